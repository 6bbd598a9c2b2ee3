"""`graft patch`."""

import argparse
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.package import Package
from graft.patcher.patch import shipped_patches
from graft.patcher.plan import is_applied, make_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="report, and write nothing")
    mode.add_argument("--diff", action="store_true", help="print what would change")
    mode.add_argument("--revert", action="store_true", help="restore the original files")
    parser.add_argument(
        "--root", type=Path, metavar="VLLM_PACKAGE_DIR", help="default: the installed vLLM"
    )


def run(args: argparse.Namespace) -> None:
    package = Package.find(args.root)
    patches = {} if args.revert else shipped_patches()
    plan = make_plan(package, patches)
    if plan.problems:
        raise GraftError("\n\n".join([f"{package.root} was left as it is.", *plan.problems]))

    if args.diff:
        print(plan.diff(), end="")
    elif args.check:
        for name, patch in patches.items():
            state = "applied" if is_applied(package, name, patch) else "would apply"
            print(f"{state:<12}{name:<18}{patch.file}")
        print(f"Files to change in {package.root}: {len(plan.changes)}")
    else:
        plan.write()
        for file in plan.changes:
            print(f"{'restored' if args.revert else 'patched'} {file}")
        print(f"Files changed in {package.root}: {len(plan.changes)}")
