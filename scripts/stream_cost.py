"""The API server's CPU time for each streamed token, with and without graft's splitting of steps.

It needs no GPU: the engine is replaced by one that recites a text, so many tokens a step.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tabulate import tabulate

from graft import emulator

TOKENS = 256
TEXT = "The river rises in the hills, and takes a slow way through the plain to the sea. " * TOKENS
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS = {"graft off": {}, "trees on": {"GRAFT_TREE": "best-first"}}


def read_stream(port: int) -> None:
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        if b'"finish_reason":"stop"' not in (text := response.read()):
            raise RuntimeError(f"The stream has failed: {text[-500:]!r}")


async def time_round(app: Any, port: int, step: int, users: int) -> float:
    """Return the microseconds a token of the server's thread. The clients have their own."""
    engine, loop = app.state.engine_client, asyncio.get_running_loop()
    tokens = engine.renderer.tokenizer.encode(TEXT)[:TOKENS]
    engine.engine_core.steps = [tokens[start : start + step] for start in range(0, TOKENS, step)]
    with ThreadPoolExecutor(users) as pool:
        start = time.thread_time()
        await asyncio.gather(*(loop.run_in_executor(pool, read_stream, port) for _ in range(users)))
        return (time.thread_time() - start) * 1e6 / (users * TOKENS)


async def measure(args: argparse.Namespace) -> None:
    import uvicorn

    from scripts.lib.scripted_server import scripted_app, use_parsers

    apps, tasks = {}, []
    for name, variables in SERVERS.items():
        app = await scripted_app(["--model", args.model, "--max-model-len", "512"], variables)
        listener = socket.create_server(("127.0.0.1", 0))
        apps[name] = (app, listener.getsockname()[1])
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
        tasks.append(asyncio.create_task(server.serve([listener])))
    rows = []
    for parser in (None, args.tool_call_parser):
        for step in args.steps:
            times: dict[str, list[float]] = {name: [] for name in apps}
            for _ in range(args.rounds):
                for name, (app, port) in apps.items():
                    use_parsers(app, tool=parser)
                    times[name].append(await time_round(app, port, step, args.users))
            rows.append([parser or "none", step, *map(statistics.median, times.values())])
    headers = ["Parser", "Tokens a step", *(f"{name}, µs a token" for name in apps)]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="its weights are not read")
    parser.add_argument("--tool-call-parser", default="hermes")
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 4, 16], help="tokens a step")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=21)
    os.environ.update(emulator.ENVIRONMENT)
    import uvloop

    uvloop.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
