"""Define and check the options that `graft ab` and `graft tune` share."""

import argparse
import signal
import time
from pathlib import Path

from graft.client import prompts
from graft.client.ab import out
from graft.client.address import DEFAULT_URL
from graft.client.ctl import add_control_argument
from graft.client.prompts.reader import FORMATS
from graft.errors import GraftError

_RANGES = {
    "rounds": (2, 1000),
    "concurrency": (1, 1024),
    "rate": (0.01, 1000),
    "requests": (1, 100_000),
    "max_tokens": (2, 1_000_000),
    "temperature": (0, 2),
    "near_tie": (0, 100),
    "margin": (0.1, 100),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help=f"of the one server (default: {DEFAULT_URL}, or the port of a tag)")
    add_control_argument(parser)
    add("--out", type=Path, metavar="FOLDER", help="default: a new one in results/")

    add = parser.add_argument_group("the requests").add_argument
    add(
        "--prompts", nargs="+", default=[*prompts.BUILT_IN], metavar="FILE", help="or chat, or edit"
    )
    add("--format", type=str.lower, choices=FORMATS, help="default: by each file's suffix")
    add("--column", default="prompt", metavar="NAME", help="of a CSV file (default: %(default)s)")
    add("--chat", action="store_true", help="send each plain text as a user's message")
    add("--skip-broken", action="store_true", help="leave out the records that cannot be read")
    add("--seed", type=int, default=0, help="of the sample and the arrivals (default: 0)")
    add("--model", help="default: each request's own, or the first that the server lists")
    add("--max-tokens", type=int, help="default: each request's own; 128 for a bare prompt")
    add("--temperature", type=float, help="default: each request's own; 0 for a bare prompt")

    group = parser.add_argument_group("the load")
    add = group.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=int, nargs="+", default=[1, 8], metavar="N", help="default: 1 8")
    add("--rate", type=float, nargs="+", metavar="R", help="requests that arrive in a second")
    add = group.add_argument
    add("--rounds", type=int, default=6, help="default: %(default)s")
    add("--requests", type=int, help="in each round (default: 2 N or 10 R, and at least 8)")
    add("--keep-cache", action="store_true", help="let a side's requests share the prefix cache")

    add = parser.add_argument_group("the verdict").add_argument
    add("--near-tie", type=float, default=0.25, metavar="NATS", help="default: %(default)s")
    add("--margin", type=float, default=5, metavar="PERCENT", help="that matters (default: 5)")
    add("--protect-tail", action="store_true", help="B fails if its p95 or p99 latency is worse")


def prepare(args: argparse.Namespace) -> None:
    """Check the options and make the results folder, before any time is spent."""
    for name, (least, most) in _RANGES.items():
        values = getattr(args, name)
        for value in values if isinstance(values, list) else [values]:
            if value is not None and not least <= value <= most:
                raise GraftError(f"--{name.replace('_', '-')} must be from {least} to {most}.")
    args.concurrency = sorted(set(args.concurrency))
    args.rate = args.rate and sorted(set(args.rate))
    if args.requests and not args.rate and args.requests < args.concurrency[-1]:
        raise GraftError("--requests must be at least the highest --concurrency.")
    args.out = args.out or Path("results", time.strftime(f"{args.command}-%Y%m%d-%H%M%S"))
    out.require_usable(args.out)
    # Treat these signals as Ctrl-C, so that the trial ends and the container is removed at once.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must hold.
            signal.signal(number, signal.default_int_handler)
