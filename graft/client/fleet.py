"""`graft status` gives each of several servers a row, or an entry in its JSON."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any

from tabulate import tabulate

from graft.client.api import Api, Metrics
from graft.client.readings import CLEAR, GENERATED, Reader, control_line, figures, load_of
from graft.errors import GraftError

VERSION = 1
_COLUMNS = ("server", "tree", "running", "waiting", "KV cache", "tokens/s", "a step", "control")


async def show(urls: list[str], seconds: float, watch: bool, as_json: bool) -> int:
    """Return 1 if any server gave no answer. The others are shown all the same."""
    async with AsyncExitStack() as stack:
        readers = [Reader(await stack.enter_async_context(Api(url))) for url in urls]
        while True:
            *servers, _ = await asyncio.gather(
                *(_describe(each, seconds) for each in readers), asyncio.sleep(seconds, {})
            )
            if as_json:
                print(json.dumps({"version": VERSION, "servers": servers}), flush=True)
            else:
                print(CLEAR * watch + table(servers), flush=True)
            if not watch:
                return int(any(each["error"] for each in servers))


async def _describe(reader: Reader, seconds: float) -> dict[str, Any]:
    """docs/guide/operate.md lists the fields."""
    url = str(reader.api.address)
    try:
        before, now, took = await reader.read(seconds)
    except GraftError as error:
        return {"url": url, "error": str(error)}
    running, waiting, usage = load_of(now)
    return {
        "url": url,
        "error": None,
        "models": list(now.by("vllm:num_requests_running", "model_name")),
        "missing_patches": [
            name for name, is_on in now.by("graft:patch", "name").items() if not is_on
        ],
        "settings": now.settings(),
        "control": control_line(now),
        "running": int(running),
        "waiting": int(waiting),
        "kv_cache_usage": usage,
        "tokens_a_second": now.increase(GENERATED, before) / took,
        "now": _by_field(figures(before, now)),
        "since_boot": _by_field(figures(Metrics([]), now)),
    }


def _by_field(values: dict[str, float | None]) -> dict[str, float | None]:
    return {name.replace(" ", "_").replace("-", "_"): value for name, value in values.items()}


def table(servers: list[dict[str, Any]]) -> str:
    rows = [
        [
            each["url"],
            each["settings"].get("tree"),
            each["running"],
            each["waiting"],
            f"{each['kv_cache_usage']:.0%}",
            round(each["tokens_a_second"]),
            each["now"]["tokens_a_step"],
            each["control"],
        ]
        if not each["error"]
        else [each["url"], *[None] * (len(_COLUMNS) - 2), "NO ANSWER"]
        for each in servers
    ]
    errors = [each["error"] for each in servers if each["error"]]
    return "\n\n".join([tabulate(rows, _COLUMNS, floatfmt=".2f", missingval="-"), *errors])
