"""The `graft` command."""

import argparse
import sys

from graft import drift, serve
from graft.control import command as ctl
from graft.errors import GraftError
from graft.patcher import command as patch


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
    ctl.add_arguments(commands.add_parser("ctl", help="show or change a running server's settings"))
    drift.add_arguments(commands.add_parser("drift", help="check that a server repeats itself"))
    args, vllm_flags = parser.parse_known_args(argv)
    try:
        if args.command == "patch":
            patch.run(parser.parse_args(argv))
        elif args.command == "ctl":
            return ctl.run(parser.parse_args(argv))
        elif args.command == "drift":
            return drift.run(parser.parse_args(argv))
        # Which of vLLM's flags take a value is unknown here, so a value could pass for MODEL.
        elif vllm_flags and argv.index(vllm_flags[0]) < argv.index(args.model):
            raise GraftError(f"Put MODEL before {vllm_flags[0]} and vLLM's other flags.")
        else:
            serve.run(args, vllm_flags)
    except (GraftError, OSError) as error:
        print(f"graft: {error}", file=sys.stderr)
        return 1
    return 0
