"""The harness measures graft beside stock vLLM, and saves the figures with what they ran on."""

import argparse
import sys
import tempfile
from pathlib import Path

from graft.client.ab import out
from graft.errors import GraftError
from scripts.bench import acceptance, kernel, markdown, page, pair, results, step
from scripts.bench.replay import command as replay
from scripts.bench.serving import command as serving

_MEASUREMENTS = {
    "kernel": kernel,
    "step": step,
    "acceptance": acceptance,
    "replay": replay,
    "serving": serving,
}
_TOOLS = {"pair": pair, "show": markdown, "publish": page}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (_MEASUREMENTS | _TOOLS).items():
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        if name in _MEASUREMENTS:
            add = command.add_argument
            add("--cases", nargs="+", metavar="NAME", help=f"from scripts/bench/cases/{name}.yaml")
            add("--file", type=Path, help="a file of your own cases, in place of that one")
            add("--out", type=Path, default=Path("results"), help="the folder for results and logs")
        module.add_arguments(command)
    args = parser.parse_args(argv)
    args.default_of = commands.choices[args.command].get_default
    return args


def measure(args: argparse.Namespace) -> None:
    """The tables that are complete are saved, even if a later case fails."""
    out.require_writable(args.out)
    tables = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            for table in _MEASUREMENTS[args.command].measure(args, Path(folder)):
                tables.append(results.stamped(table, args))
                print(markdown.section(tables[-1]), flush=True)
    finally:
        if tables:
            (saved,) = out.save(args.out, {".json": results.encode(tables)}, "bench")
            print(f"Saved as {saved}.")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.command in _TOOLS:
        _TOOLS[args.command].run(args)
    else:
        measure(args)


if __name__ == "__main__":
    try:
        main()
    except (GraftError, OSError) as error:
        sys.exit(f"bench: {error}")
