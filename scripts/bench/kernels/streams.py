"""This module times the API server's CPU for each streamed token, with graft off and trees on.

It needs no GPU: the engine is replaced by one that recites a text, so many tokens a step.
"""

import asyncio
import json
import socket
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
import uvloop
from pydantic import PositiveInt

from scripts.lib.scripted_server import scripted_app, use_parsers

_TOKENS, _USERS = 256, 16
_TEXT = "The river rises in the hills, and takes a slow way through the plain to the sea. " * 256
_SERVERS = {"graft off": {}, "trees on": {"GRAFT_TREE": "best-first"}}


def measure(
    parser: str,
    step: PositiveInt,
    rounds: PositiveInt = 21,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",  # whose weights are not read
) -> dict[str, float]:
    return uvloop.run(_take_turns(None if parser == "none" else parser, step, rounds, model))


async def _take_turns(parser: str | None, step: int, rounds: int, model: str) -> dict[str, float]:
    apps, servers = {}, {}
    for name, variables in _SERVERS.items():
        app = await scripted_app(["--model", model, "--max-model-len", "512"], variables)
        use_parsers(app, tool=parser)
        listener = socket.create_server(("127.0.0.1", 0))
        apps[name] = (app, listener.getsockname()[1])
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
        servers[server] = asyncio.create_task(server.serve([listener]))
    runs = [{name: await _time_round(*apps[name], step) for name in apps} for _ in range(rounds)]
    for server, task in servers.items():
        server.should_exit = True
        await task
    return {name: round(statistics.median(run[name] for run in runs)) for name in apps}


def _read_stream(port: int) -> None:
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        if b'"finish_reason":"stop"' not in (text := response.read()):
            raise RuntimeError(f"The stream has failed: {text[-500:]!r}")


async def _time_round(app: Any, port: int, step: int) -> float:
    """Return the microseconds a token of the server's thread. The clients have their own."""
    engine, loop = app.state.engine_client, asyncio.get_running_loop()
    tokens = engine.renderer.tokenizer.encode(_TEXT)[:_TOKENS]
    engine.engine_core.steps = [tokens[start : start + step] for start in range(0, _TOKENS, step)]
    with ThreadPoolExecutor(_USERS) as pool:
        start = time.thread_time()
        await asyncio.gather(
            *(loop.run_in_executor(pool, _read_stream, port) for _ in range(_USERS))
        )
        return (time.thread_time() - start) * 1e6 / (_USERS * _TOKENS)
