"""What `graft ab` and `graft tune` share on the command line."""

import argparse
import signal
import time
from pathlib import Path

from graft.client import prompts
from graft.client.address import DEFAULT_URL
from graft.client.ctl import add_control_argument
from graft.errors import GraftError

_RANGES = {
    "rounds": (2, 1000),
    "concurrency": (1, 1024),
    "requests": (1, 100_000),
    "max_tokens": (2, 1_000_000),
    "temperature": (0, 2),
    "near_tie": (0, 100),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help=f"of the one server (default: {DEFAULT_URL}, or the port of a tag)")
    add_control_argument(parser)
    add("--model", help="default: the first that each server lists")
    add(
        "--prompts", nargs="+", default=[*prompts.BUILT_IN], metavar="FILE", help="or chat, or edit"
    )
    add("--concurrency", type=int, nargs="+", default=[1, 8], metavar="N", help="default: 1 8")
    add("--rounds", type=int, default=6, help="default: %(default)s")
    add("--requests", type=int, help="in each round (default: twice the concurrency, at least 8)")
    add("--max-tokens", type=int, default=128, help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="of the timed requests (default: 0)")
    add("--near-tie", type=float, default=0.25, metavar="NATS", help="default: %(default)s")
    add("--out", type=Path, metavar="FOLDER", help="default: a new one in results/")


def prepare(args: argparse.Namespace) -> None:
    """Checks the options and makes the folder, before any time is spent."""
    for name, (least, most) in _RANGES.items():
        values = getattr(args, name)
        for value in values if isinstance(values, list) else [values]:
            if value is not None and not least <= value <= most:
                raise GraftError(f"--{name.replace('_', '-')} must be from {least} to {most}.")
    args.concurrency = sorted(set(args.concurrency))
    if args.requests and args.requests < args.concurrency[-1]:
        raise GraftError("--requests must be at least the highest --concurrency.")
    args.out = args.out or Path("results", time.strftime(f"{args.command}-%Y%m%d-%H%M%S"))
    if (args.out / "ab.json").exists():
        raise GraftError(f"{args.out} holds earlier results. Give another --out.")
    args.out.mkdir(parents=True, exist_ok=True)
    # Treat these signals as Ctrl-C, so that the control file and the container are restored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
