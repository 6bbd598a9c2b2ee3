"""`graft ab` tests whether configuration B is faster than A, and gives the same output."""

import argparse
from typing import Any

from graft.client.ab import options, sides
from graft.errors import GraftError

TOO_SLOW, OUTPUTS_DIFFER, REQUESTS_FAILED = 3, 4, 5  # exit codes; 1 and 2 are errors
INCONCLUSIVE, TAIL_WORSE = 6, 7  # Each of these needs its own flag.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", help="an image tag, a URL, or a setting such as 'tau 0.3'"
    )
    parser.add_argument("b", metavar="B", help="another of the same kind")
    parser.add_argument("--require-faster", action="store_true", help="exit with 3 unless B is")
    parser.add_argument(
        "--require-conclusive", action="store_true", help="exit with 6 if it is inconclusive"
    )
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind, other = sides.kind_of(args.a), sides.kind_of(args.b)
    if kind is not other:
        raise GraftError(f"A and B must be of one kind, and are: {kind.kind}, {other.kind}.")
    options.prepare(args)
    from graft.client.ab.comparison import Rounds  # slow to import

    switch = sides.Tags(args.url) if kind is sides.Tags else sides.Urls()
    if kind is sides.Controls:
        switch = sides.Controls(args.control.expanduser(), args.url or options.DEFAULT_URL)
    rounds = Rounds(switch, args)
    with switch:
        for side in (args.b, args.a):
            switch.check(side)
        results = rounds.compare(args.a, args.b)
        from graft.client.ab import report

        report.write(results, args.out)
    return exit_code(results, args.require_faster)


def exit_code(results: dict[str, Any], require_faster: bool) -> int:
    from graft.client.ab.verdict import FASTER, NO_DIFFERENCE

    if any(results["failed"]):
        return REQUESTS_FAILED
    if not results["outputs_agree"]:
        return OUTPUTS_DIFFER
    passing = (FASTER,) if require_faster else (FASTER, NO_DIFFERENCE)
    if results["verdict"] not in passing:
        return TOO_SLOW
    gates = results.get("options", {})
    if gates.get("protect_tail") and results["conclusion"]["worse_tails"]:
        return TAIL_WORSE
    if gates.get("require_conclusive") and results["conclusion"]["inconclusive"]:
        return INCONCLUSIVE
    return 0
