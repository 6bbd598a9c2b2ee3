"""Sends one batch of requests at a steady concurrency, and times it."""

import asyncio
import contextlib
import json
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from graft.client.api import Api, Metrics
from graft.client.prompts import Prompt
from graft.errors import GraftError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Timing:
    tokens: int
    first: float  # seconds from the request to its first token
    last: float


def request_for(prompt: Prompt, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A request's URL path and body. A unique cache salt keeps it out of the prefix cache."""
    body = options | {"cache_salt": uuid.uuid4().hex}
    if isinstance(prompt, str):
        return "/v1/completions", body | {"prompt": prompt}
    return "/v1/chat/completions", body | {"messages": prompt}


async def in_flight(
    send: Callable[[Item], Awaitable[Result]], items: Iterable[Item], concurrency: int
) -> list[Result | GraftError]:
    limit = asyncio.Semaphore(concurrency)

    async def attempt(item: Item) -> Result | GraftError:
        async with limit:
            try:
                return await send(item)
            except GraftError as error:
                return error
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
                return GraftError(f"The answer broke off or was malformed: {error!r}")

    return await asyncio.gather(*map(attempt, items))


async def _stream(api: Api, prompt: Prompt, options: dict[str, Any]) -> Timing:
    streaming = {"stream": True, "return_token_ids": True}
    start, timing, has_ended = time.perf_counter(), Timing(0, 0, 0), False
    async with await api.open(*request_for(prompt, options | streaming)) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise GraftError(f"The stream ended in an error: {str(event['error'])[:300]}")
            for choice in event["choices"]:
                has_ended |= choice.get("finish_reason") in ("stop", "length", "tool_calls")
                if tokens := choice.get("token_ids"):
                    timing.tokens += len(tokens)
                    timing.last = time.perf_counter() - start
                    timing.first = timing.first or timing.last
    if not (has_ended and timing.tokens):
        raise GraftError("The stream ended before the answer did.")
    return timing


async def _metrics(api: Api) -> Metrics:
    with contextlib.suppress(GraftError):  # a proxy may hide them, and only one figure needs them
        return await api.metrics()
    return Metrics([])


async def measure(
    api: Api, requests: list[tuple[Prompt, dict[str, Any]]], concurrency: int
) -> dict[str, Any]:
    """A figure that no successful request gives is None."""
    before, start = await _metrics(api), time.perf_counter()
    results = await in_flight(lambda request: _stream(api, *request), requests, concurrency)
    seconds, after = time.perf_counter() - start, await _metrics(api)
    timings = [each for each in results if isinstance(each, Timing)]
    firsts = [1e3 * each.first for each in timings]
    later_tokens = sum(each.tokens - 1 for each in timings)
    later_ms = 1e3 * sum(each.last - each.first for each in timings)
    return {
        "tokens_a_second": sum(each.tokens for each in timings) / seconds or None,
        "first_token_ms": statistics.median(firsts) if firsts else None,
        "token_ms": later_ms / later_tokens if later_ms else None,
        "tokens_a_step": after.tokens_a_step(before) if before.samples else None,
        "requests": len(requests),
        "errors": [str(each) for each in results if isinstance(each, GraftError)],
    }
