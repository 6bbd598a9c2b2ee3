"""Read a server's metrics twice, and work out what `graft status` shows."""

import asyncio
import time

from graft.client.api import Api, Metrics
from graft.client.remote import folder_fault

CLEAR = "\x1b[H\x1b[2J"
GENERATED = "vllm:generation_tokens_total"
_POLL_SECONDS = 30


class Reader:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.last: tuple[Metrics, float] | None = None

    async def read(self, seconds: float) -> tuple[Metrics, Metrics, float]:
        """Return two readings of one run of the server, and the seconds between them."""
        last, self.last = self.last, None  # An error leaves none.
        while True:
            before, start = last or await self._scrape()
            await asyncio.sleep(seconds)
            now, end = last = await self._scrape()
            if now.increase(GENERATED, before) >= 0:  # A counter falls when the server restarts.
                self.last = last
                return before, now, end - start

    async def _scrape(self) -> tuple[Metrics, float]:
        return await self.api.metrics_within(_POLL_SECONDS), time.monotonic()


def load_of(now: Metrics) -> tuple[float, float, float]:
    """Return the running and the waiting requests, and the used share of the fullest KV cache."""
    running, waiting = (now.total(f"vllm:num_requests_{name}") for name in ("running", "waiting"))
    return running, waiting, max(now.by("vllm:kv_cache_usage_perc", "engine").values(), default=0)


def control_line(now: Metrics) -> str:
    values, fault = pairs(now.by("graft:control_value", "name")), folder_fault(now)
    if not now.labels("graft:control_ok"):
        if "control" not in now.settings():
            return values
        return f"unknown; {fault or 'the server reports no status: see `graft ctl`'}"
    refused = None if now.total("graft:control_ok") else "THE FILE IS REFUSED: see `graft ctl`"
    trials = [f"on trial by {holder}" for holder in now.by("graft:control_trial", "holder")]
    return "; ".join(filter(None, [values, *trials, refused, fault]))


def pairs(values: dict[str, str] | dict[str, float]) -> str:
    texts = (f"{k} {v:g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())
    return ", ".join(texts) or "none"


def figures(before: Metrics, now: Metrics) -> dict[str, float | None]:
    found = {
        "estimated speed-up": now.speed_up(before),
        "tokens a step": now.tokens_a_step(before),
    }
    steps = now.increase("graft:verified_steps_total", before)
    for name in ("nodes_verified", "dead_drafts", "side_branch_rescues", "full_accepts"):
        count = now.increase(f"graft:{name}_total", before)
        found[f"{name.replace('_', ' ')} a step"] = count / steps if steps else None
    return found
