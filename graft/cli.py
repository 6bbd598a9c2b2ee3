"""The `graft` command."""

import argparse
import sys

from graft import drift, serve, status
from graft.ab import command as ab
from graft.ab import tune
from graft.control import command as ctl
from graft.errors import GraftError
from graft.patcher import command as patch

INTERRUPTED = 130
_CLIENTS = {
    "ctl": (ctl, "show or change a running server's settings"),
    "status": (status, "show a running server's patches, experiments and figures"),
    "ab": (ab, "compare two image tags, URLs or control settings"),
    "tune": (tune, "sweep a running server's settings, and keep the best if it wins"),
    "drift": (drift, "check that a server repeats itself"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="graft", description="Patch vLLM, and serve with it.")
    commands = parser.add_subparsers(dest="command", required=True)
    patch.add_arguments(commands.add_parser("patch", help="apply the patches to vLLM"))
    serve.add_arguments(
        commands.add_parser(
            "serve",
            help="start an OpenAI-compatible server",
            epilog="Any other flag goes to `vllm serve`.",
            allow_abbrev=False,
        )
    )
    for name, (module, help) in _CLIENTS.items():
        module.add_arguments(commands.add_parser(name, help=help))
    args, vllm_flags = parser.parse_known_args(argv)
    try:
        if args.command == "patch":
            patch.run(parser.parse_args(argv))
        elif args.command in _CLIENTS:
            return _CLIENTS[args.command][0].run(parser.parse_args(argv))
        # Which of vLLM's flags take a value is unknown here, so a value could pass for MODEL.
        elif vllm_flags and argv.index(vllm_flags[0]) < argv.index(args.model):
            raise GraftError(f"Put MODEL before {vllm_flags[0]} and vLLM's other flags.")
        else:
            serve.run(args, vllm_flags)
    except (GraftError, OSError) as error:
        print(f"graft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
