"""`graft status` shows a server's patches, experiments and live figures, from its /metrics."""

import argparse
import asyncio
import time

from tabulate import tabulate

from graft.client.address import DEFAULT_URL
from graft.client.api import Api, Metrics
from graft.client.remote import folder_fault
from graft.errors import GraftError

_CLEAR = "\x1b[H\x1b[2J"
_POLL_SECONDS = 30
_GENERATED = "vllm:generation_tokens_total"
_EXPERIMENTS = ("tree", "trunc", "stable_topk", "control")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help="%(default)s")
    parser.add_argument("--watch", action="store_true", help="refresh until interrupted")
    parser.add_argument("--seconds", type=float, default=0.5, help="to measure over (%(default)s)")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds <= 3600:
        raise GraftError("--seconds must be over 0, and at most 3600.")
    asyncio.run(_show(args.url, args.seconds, args.watch))
    return 0


async def _show(url: str, seconds: float, watch: bool) -> None:
    async with Api(url) as api:
        before, start = None, 0.0
        while True:
            try:
                now, end = await api.metrics_within(_POLL_SECONDS), time.monotonic()
            except GraftError as error:
                if not watch:
                    raise
                print(f"{_CLEAR}{time.strftime('%X')} {error}\nTrying again.", flush=True)
                before = None
            else:
                # A counter falls only when the server restarts.
                if before and not (watch and now.increase(_GENERATED, before) < 0):
                    text = screen(str(api.address), before, now, end - start)
                    print(_CLEAR * watch + text, flush=True)
                    if not watch:
                        return
                before, start = now, end
            await asyncio.sleep(seconds)


def screen(url: str, before: Metrics, now: Metrics, seconds: float) -> str:
    settings, patches = now.settings(), now.by("graft:patch", "name")
    missing = [name for name, is_applied in patches.items() if not is_applied]
    state = f"{len(patches) - len(missing)} of {len(patches)} applied"
    usage = max(now.by("vllm:kv_cache_usage_perc", "engine").values(), default=0)
    running, waiting = (now.total(f"vllm:num_requests_{name}") for name in ("running", "waiting"))
    head = {
        "server": f"{url}, {', '.join(now.by('vllm:num_requests_running', 'model_name'))}",
        "patches": ", not ".join([state, *missing]) if patches else "none: this is stock vLLM",
        "active": ", ".join(name for name in _EXPERIMENTS if name in settings) or "nothing",
        "at boot": _pairs(settings),
        "control": _control(now),
        "load": f"{running:.0f} running, {waiting:.0f} waiting, KV cache {usage:.0%} full",
    }

    live, overall = _figures(before, now), _figures(Metrics([]), now)
    rows = [[name, live[name], overall[name]] for name in live]
    rows.insert(0, ["tokens a second", now.increase(_GENERATED, before) / seconds])
    table = tabulate(rows, ["", "now", "since boot"], floatfmt=".2f", missingval="-")
    return f"{tabulate(head.items(), tablefmt='plain', maxcolwidths=[None, 80])}\n\n{table}"


def _control(now: Metrics) -> str:
    values, fault = _pairs(now.by("graft:control_value", "name")), folder_fault(now)
    if not now.labels("graft:control_ok"):
        if "control" not in now.settings():
            return values
        return f"unknown; {fault or 'the server reports no status: see `graft ctl`'}"
    refused = None if now.total("graft:control_ok") else "THE FILE IS REFUSED: see `graft ctl`"
    trials = [f"on trial by {holder}" for holder in now.by("graft:control_trial", "holder")]
    return "; ".join(filter(None, [values, *trials, refused, fault]))


def _pairs(values: dict[str, str] | dict[str, float]) -> str:
    texts = (f"{k} {v:g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())
    return ", ".join(texts) or "none"


def _figures(before: Metrics, now: Metrics) -> dict[str, float | None]:
    figures = {
        "estimated speed-up": now.speed_up(before),
        "tokens a step": now.tokens_a_step(before),
    }
    steps = now.increase("graft:verified_steps_total", before)
    for name in ("nodes_verified", "dead_drafts", "side_branch_rescues", "full_accepts"):
        count = now.increase(f"graft:{name}_total", before)
        figures[f"{name.replace('_', ' ')} a step"] = count / steps if steps else None
    return figures
