"""`graft patch` applies, checks, shows or reverts the patches."""

import argparse
import sys
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.drift import find_drift
from graft.patcher.findings import Change, tally
from graft.patcher.package import Package, printable
from graft.patcher.patch import patches_if_they_load, shipped_patches
from graft.patcher.plan import is_applied, make_plan
from graft.patcher.record import COMMAND, read_record

_REMEDY = (
    "graft was not written for this vLLM. Install the pinned one again, or bring each user in line "
    f"and run `{COMMAND} --accept`: see docs/reference/patching.md."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="report, and write nothing")
    mode.add_argument("--diff", action="store_true", help="print what would change")
    mode.add_argument("--revert", action="store_true", help="restore the original files")
    parser.add_argument(
        "--root", type=Path, metavar="VLLM_PACKAGE_DIR", help="default: the installed vLLM"
    )


def run(args: argparse.Namespace) -> int:
    package = Package.find(args.root)
    with package.locked():
        _run(args, package)
    return 0


def _run(args: argparse.Namespace, package: Package) -> None:
    patches = {} if args.revert else shipped_patches()
    record = {} if args.revert else read_record()
    plan = make_plan(package, patches)
    if drift := find_drift(package, record):
        # The plan has already shown these anchors, each with the text that is most like it.
        shown = {(problem.partition(":")[0], Change.ANCHOR) for problem in plan.problems}
        plan.problems += [str(each) for each in drift if (each.path, each.change) not in shown]
        plan.problems += [_REMEDY, tally(drift)]
    if plan.problems:
        raise GraftError(
            printable("\n\n".join([f"{package.root} was left as it is.", *plan.problems]))
        )

    for file in map(printable, plan.copies):
        print(f"graft: left {file} alone: it holds patches, but is not vLLM's.", file=sys.stderr)
    edits = [*map(printable, plan.dropped_edits(patches or patches_if_they_load()))]
    if args.diff:
        print(printable(plan.diff()), end="")
    elif args.check:
        for name, patch in patches.items():
            state = "applied" if is_applied(package, name, patch) else "would apply"
            print(f"{state:<12}{name:<18}{patch.file}")
        for edit in edits:
            print(f"graft: would drop a change in {edit}", file=sys.stderr)
        print(f"Names in vLLM that match: {sum(len(used.names) for used in record.values())}")
        print(f"Files to change in {package.root}: {len(plan.changes)}")
    else:
        plan.write()
        for edit in edits:
            print(f"graft: dropped a change in {edit}", file=sys.stderr)
        for file in plan.changes:
            print(f"{'restored' if args.revert else 'patched'} {file}")
        print(f"Files changed in {package.root}: {len(plan.changes)}")
