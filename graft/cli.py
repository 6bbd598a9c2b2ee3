"""Parse the command line of `graft`, and run the command that it names."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

from graft.errors import GraftError
from graft.launch import check, compose, serve
from graft.launch.setting_flags import add_settings, respelled
from graft.patcher.plan import PINNED_VERSION

INTERRUPTED = 130
# Only the module of the command that runs is imported, so that each command starts quickly.
_COMMANDS = {
    "patch": ("graft.patcher.command", "apply the patches to vLLM"),
    "ctl": ("graft.client.ctl", "show or change a running server's settings"),
    "status": ("graft.client.status", "show a running server's patches, experiments and figures"),
    "ab": ("graft.client.ab.command", "compare two image tags, URLs or control settings"),
    "tune": (
        "graft.client.ab.tune",
        "sweep a running server's settings, and keep the best if it wins",
    ),
    "drift": ("graft.client.drift", "check that a server repeats itself"),
    "selftest": ("graft.selftest.command", "check the kernels and tiny engines on this card"),
    "learn": ("graft.learn", "make a table of successors, which draft where no drafter does"),
}
_LAUNCHERS = {
    "serve": "start an OpenAI-compatible server",
    "check": "say what will run for a model, before its weights are downloaded",
}


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (GraftError, OSError) as error:
        print(f"graft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="graft", description="Patch vLLM, and serve with it.")
    release = f"graft {version('vllm-graft')}, for vLLM {PINNED_VERSION}"
    parser.add_argument("--version", "-v", action="version", version=release)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, help in _LAUNCHERS.items():
        launcher = commands.add_parser(
            name,
            help=help,
            usage="%(prog)s MODEL [options] [any `vllm serve` flag]",
            description="MODEL is a Hugging Face name or a folder. --config can give it too.",
            epilog="Any other flag is one of `vllm serve`. --help=all lists those too.",
            allow_abbrev=False,
        )
        add_settings(launcher)
    check.add_arguments(commands.choices["check"])
    for name, (module, help) in _COMMANDS.items():
        command = commands.add_parser(name, help=help)
        if name in argv:
            import_module(module).add_arguments(command)

    if argv and argv[0] in _LAUNCHERS:
        return _launch(argv[0], commands.choices[argv[0]], argv[1:])
    if argv[:1] == ["learn"]:
        return import_module("graft.learn").run(*parser.parse_known_args(argv))
    args = parser.parse_args(argv)
    return import_module(_COMMANDS[args.command][0]).run(args)


def _launch(command: str, parser: argparse.ArgumentParser, words: list[str]) -> int:
    if topic := next((word for word in words if word.startswith("--help=")), None):
        print(parser.format_help(), flush=True)
        serve.show_vllm_help(topic)
        return 0
    args, vllm_flags = parser.parse_known_args(respelled(words))
    if command == "check":
        if of_env_file := not vllm_flags:  # No model was given, so .env supplies the command.
            args, vllm_flags = parser.parse_known_args(respelled(compose.command() + words))
        return check.run(args, vllm_flags, of_env_file)
    serve.run(args, vllm_flags)
    return 0
