"""`graft status` shows a server's patches, experiments and live figures, from its /metrics."""

import argparse
import asyncio
import time

from tabulate import tabulate

from graft.client import fleet
from graft.client.address import DEFAULT_URL
from graft.client.api import Api, Metrics
from graft.client.readings import CLEAR, GENERATED, Reader, control_line, figures, load_of, pairs
from graft.errors import GraftError

_EXPERIMENTS = ("tree", "trunc", "stable_topk", "control")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help=f"several get a row each (default: {DEFAULT_URL})")
    add("--watch", action="store_true", help="refresh until interrupted")
    add("--seconds", type=float, default=0.5, help="to measure over (%(default)s)")
    add("--json", action="store_true", help="print one JSON object, or with --watch one a line")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds <= 3600:
        raise GraftError("--seconds must be over 0, and at most 3600.")
    urls = args.urls or [DEFAULT_URL]
    if args.json or len(urls) > 1:
        return asyncio.run(fleet.show(urls, args.seconds, args.watch, args.json))
    asyncio.run(_show(urls[0], args.seconds, args.watch))
    return 0


async def _show(url: str, seconds: float, watch: bool) -> None:
    async with Api(url) as api:
        reader = Reader(api)
        while True:
            try:
                text = screen(str(api.address), *await reader.read(seconds))
            except GraftError as error:
                if not watch:
                    raise
                print(f"{CLEAR}{time.strftime('%X')} {error}\nTrying again.", flush=True)
                await asyncio.sleep(seconds)
            else:
                print(CLEAR * watch + text, flush=True)
                if not watch:
                    return


def screen(url: str, before: Metrics, now: Metrics, seconds: float) -> str:
    settings, patches = now.settings(), now.by("graft:patch", "name")
    missing = [name for name, is_applied in patches.items() if not is_applied]
    state = f"{len(patches) - len(missing)} of {len(patches)} applied"
    running, waiting, usage = load_of(now)
    head = {
        "server": f"{url}, {', '.join(now.by('vllm:num_requests_running', 'model_name'))}",
        "patches": ", not ".join([state, *missing]) if patches else "none: this is stock vLLM",
        "active": ", ".join(name for name in _EXPERIMENTS if name in settings) or "nothing",
        "at boot": pairs(settings),
        "control": control_line(now),
        "load": f"{running:.0f} running, {waiting:.0f} waiting, KV cache {usage:.0%} full",
    }

    live, overall = figures(before, now), figures(Metrics([]), now)
    rows = [[name, live[name], overall[name]] for name in live]
    rows.insert(0, ["tokens a second", now.increase(GENERATED, before) / seconds])
    table = tabulate(rows, ["", "now", "since boot"], floatfmt=".2f", missingval="-")
    return f"{tabulate(head.items(), tablefmt='plain', maxcolwidths=[None, 80])}\n\n{table}"
