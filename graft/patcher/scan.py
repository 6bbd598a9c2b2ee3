"""Write the record of what graft uses of vLLM, from the source of both."""

import argparse
import sys
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.accept import accept_some, rewrite
from graft.patcher.findings import tally
from graft.patcher.ownership import remember
from graft.patcher.package import Package, printable
from graft.patcher.patch import shipped_patches
from graft.patcher.record import COMMAND, RECORD, read_record
from graft.patcher.usage import scan

REPOSITORY = Path(__file__).parents[2]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument(
        "--accept",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="record what has changed in vLLM: the findings of these names, or else all",
    )
    parser.add_argument(
        "--root", type=Path, metavar="VLLM_PACKAGE_DIR", help="default: the installed vLLM"
    )
    args = parser.parse_args(argv)
    try:
        patches = shipped_patches()
        found = scan(REPOSITORY, Package.find(args.root), patches)
        remember(read_record(RECORD) if RECORD.exists() else {}, patches)
        if args.accept and (left := accept_some(RECORD, found, args.accept)):
            print(f"Accepted {', '.join(args.accept)}. These are left:\n{tally(left)}")
            return 0
        if args.accept and found.missing():
            print("\n".join(["Accepted the last finding. These are left:", *found.missing()]))
            return 0
        record = rewrite(RECORD, found, accept=args.accept is not None)
    except (GraftError, OSError) as error:
        print(printable(f"The record was left as it is.\n\n{error}"), file=sys.stderr)
        return 1
    uses = [use for used in record.values() for use in used.names.values()]
    bodies = sum(use.body is not None for use in uses)
    print(f"Recorded {len(uses)} names in {len(record)} of vLLM's files, {bodies} with their body.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
