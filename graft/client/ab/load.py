"""Send requests at a steady concurrency or at a fixed arrival rate, and time them."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from graft.client.ab import figures
from graft.client.ab.stream import Timing, timed
from graft.client.api import Api, Metrics, failure
from graft.client.prompts.request import Request
from graft.control.quoting import QuotingError, cause_of
from graft.errors import GraftError

Result = TypeVar("Result")
_BROKEN = (
    *(aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError),
    *(ValueError, LookupError, TypeError, AttributeError, RecursionError),
)
# The float is the time when the request was due.
_Send = Callable[[Request, float], Awaitable[None]]


@dataclass(frozen=True)
class Load:
    """A load has a `concurrency` or a `rate`. Without `seconds`, each request is sent once."""

    concurrency: int | None = None  # users, each of whom sends again at once
    rate: float | None = None  # Poisson arrivals a second, whether or not the server keeps up
    seconds: float | None = None  # The window lasts this long, and the requests repeat to fill it.
    ramp: float = 0  # seconds of load before the window
    seed: int = 0  # This seeds the arrivals.
    cache: str | None = None  # requests under one name share the prefix cache; None shares nothing

    def __post_init__(self) -> None:
        if bool(self.concurrency) == bool(self.rate):
            raise GraftError("A load has either a concurrency or a rate.")
        if self.ramp and not self.seconds:
            raise GraftError("A ramp needs a duration to follow it.")


async def measure(api: Api, requests: Sequence[Request], load: Load) -> dict[str, Any]:
    """Run the load, and return its figures, the server's own, `requests` and `errors`.

    Requests that are under way when the window closes run to their end, so the server is left idle.
    With no window and two requests for each user, the throughput and the server's figures end when
    the first user has no more to send. The slowest answers would otherwise stand for a lower load.
    """
    results: list[Timing | GraftError] = []

    async def send(request: Request, due: float) -> None:
        results.append(await attempt(timed(api, salted(request, load.cache), due), request.place))

    before, begin = await _metrics(api), time.perf_counter()
    start = begin + load.ramp
    end = start + (load.seconds or math.inf)
    queue: Iterator[Request] = itertools.cycle(requests) if load.seconds else iter(requests)
    ran_out, busy_until = asyncio.Event(), math.inf
    queue = itertools.chain(queue, iter(ran_out.set, None))  # A read past the end sets `ran_out`.
    sending = (_open_loop if load.rate else _closed_loop)(send, queue, load, begin, end)

    async def when_a_user_idles() -> tuple[float, Metrics]:
        await ran_out.wait()
        return time.perf_counter(), await _metrics(api)

    if load.seconds:
        _, before, after = await asyncio.gather(sending, _metrics(api, start), _metrics(api, end))
    elif len(requests) >= 2 * (load.concurrency or math.inf):
        _, (busy_until, after) = await asyncio.gather(sending, when_a_user_idles())
        end = time.perf_counter()
    else:
        await sending
        end, after = time.perf_counter(), await _metrics(api)
    timings = [each for each in results if isinstance(each, Timing)]
    hits = after.increase("vllm:prefix_cache_hits_total", before)
    queries = after.increase("vllm:prefix_cache_queries_total", before)
    has_metrics = before.samples and after.samples
    return figures.of(timings, start, end) | {
        "tokens_a_second": figures.throughput(timings, start, min(end, busy_until)),
        "tokens_a_step": after.tokens_a_step(before) if has_metrics else None,
        "estimated_speed_up": after.speed_up(before) if has_metrics else None,
        # vLLM counts hits and queries in prompt tokens.
        "cache_hits": hits / queries if has_metrics and queries else None,
        "requests": len(results),
        "errors": [each for each in results if isinstance(each, GraftError)],
    }


async def _closed_loop(
    send: _Send, queue: Iterator[Request], load: Load, begin: float, end: float
) -> None:
    async def user(joins: float) -> None:
        await _until(joins)
        while (now := time.perf_counter()) < end and (request := next(queue, None)):
            await send(request, now)

    # Users join over the first half of the ramp, or their answers would all end together.
    users = load.concurrency or 0
    await asyncio.gather(*(user(begin + load.ramp / 2 * n / users) for n in range(users)))


async def _open_loop(
    send: _Send, queue: Iterator[Request], load: Load, begin: float, end: float
) -> None:
    gaps, due, sent = random.Random(load.seed), begin, []
    for request in queue:
        if due >= end:
            break
        await _until(due)
        sent.append(asyncio.ensure_future(send(request, due)))
        due += gaps.expovariate(load.rate or 0)
    await asyncio.gather(*sent)


async def _until(moment: float) -> None:
    await asyncio.sleep(max(0, moment - time.perf_counter()))


async def _metrics(api: Api, moment: float = 0) -> Metrics:
    await _until(moment)
    with contextlib.suppress(GraftError):  # a proxy may hide them, and few figures need them
        return await api.metrics()
    return Metrics([])


def salted(request: Request, cache: str | None = None) -> Request:
    """Salt the request, so that it shares a prefix only under the same `cache` and own salt."""
    both = f"{cache or uuid.uuid4()} {request.body.get('cache_salt')!a}"
    return request.changed(cache_salt=hashlib.sha256(both.encode()).hexdigest()[:32])


async def attempt(answer: Awaitable[Result], place: str) -> Result | GraftError:
    try:
        return await answer
    except GraftError as error:
        fault = error
    except _BROKEN as error:
        fault = failure("The answer broke off or was malformed", error)
    where = f"{place}: " if place else ""
    return QuotingError(f"{where}{fault}", cause=where + cause_of(fault))
