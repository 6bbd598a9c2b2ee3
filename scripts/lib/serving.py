"""Measures real servers over HTTP, while requests keep arriving.

A GPU holds only a few servers. So graft's stays up, stock's modes come in waves, and each mode is
compared with the rounds that graft ran beside it.
"""

import argparse
import asyncio
import functools
import itertools
import json
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from graft.client import prompts
from graft.client.ab.load import Load, measure
from graft.client.api import Api
from graft.client.prompts.request import Request
from graft.errors import GraftError
from scripts.lib import serving_tables, traffic
from scripts.lib.servers import CHAIN, GRAFT, RIVALS, Launcher, Server, rivals_for

_TOKENS, _KV_GIB = 192, 12
_BUSY_CLIENT = 0.9  # of a core, from which the client may be what limits the throughput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the serving section").add_argument
    add("--users", type=int, nargs="+", default=[1, 8, 32, 64, 256])
    add("--cases", nargs="+", choices=traffic.CASES, default=[*traffic.CASES])
    add("--rivals", nargs="+", choices=RIVALS, help="stock vLLM's modes (default: all that fit)")
    add("--seconds", type=float, default=5, help="that count in each run")
    add("--ramp", type=float, default=2, help="seconds of load before those")
    add("--graph-tokens", type=int, nargs=2, default=[2048, 2048], metavar=("DECODE", "PREFILL"))
    add("--memory", type=int, default=0, metavar="TOKENS", help="graft's, of earlier answers")
    add("--server-args", default="", metavar="FLAGS", help="more flags for every server")


def compare(args: argparse.Namespace, launcher: Launcher) -> dict[str, list[dict[str, Any]]]:
    flags, runs = _same_for_all(args), []
    at_once, missing = max(1, args.together - 1), []
    modes = args.rivals or rivals_for(args.model)
    with (
        closing(launcher.start(GRAFT, flags, "serving")) as ours,
        (args.out / "serving.jsonl").open("a", buffering=1) as record,
    ):
        for wave in range(0, len(modes), at_once):
            with ExitStack() as stack:
                names = modes[wave : wave + at_once]
                rivals = [launcher.start(name, flags, "serving") for name in names]
                for rival in rivals:
                    stack.callback(rival.close)
                ours.wait()
                ready = [rival for rival in rivals if _has_started(rival)]
                missing += [{"mode": r.name, "log": str(r.log)} for r in rivals if r not in ready]
                for run in _rounds(args, [ours, *ready]) if ready else ():
                    runs.append(run | {"wave": wave})
                    print(json.dumps(runs[-1]), file=record)
    return serving_tables.summarise(runs) | (
        {"modes that did not start": missing} if missing else {}
    )


def start_up_costs(launcher: Launcher) -> dict[str, list[dict[str, Any]]]:
    """Each server alone on the GPU, with vLLM's defaults."""
    rows = []
    for name in (CHAIN, GRAFT):
        with closing(launcher.start(name, [], "start-up")) as server:
            rows.append({"server": name, **server.wait()})
    return {"start-up with default flags": rows}


def _same_for_all(args: argparse.Namespace) -> list[str]:
    decode, prefill = args.graph_tokens
    graphs = {
        "max_decode_cudagraph_capture_requests": max(args.users),
        "max_decode_cudagraph_capture_tokens": decode,
        "max_prefill_cudagraph_capture_tokens": prefill,
    }
    flags = {
        "max-num-seqs": max(args.users),
        # One flag each, since a later flag of this form would replace a whole JSON value.
        **{f"compilation-config.{name}": value for name, value in graphs.items()},
        "kv-cache-memory-bytes": int((args.given.get("kv_gib") or _KV_GIB) * 2**30),
        "gpu-memory-utilization": 0.02,  # now only the share that must be free at the start
        "max-model-len": "auto",
    }
    return [f"--{name}={value}" for name, value in flags.items()]


def _has_started(server: Server) -> bool:
    try:
        server.wait()
    except GraftError as error:
        print(error, file=sys.stderr)
        return False
    return True


def _rounds(args: argparse.Namespace, servers: list[Server]) -> Iterator[dict[str, Any]]:
    """The servers take turns on each load, in an order that alternates."""
    own = [each for source in args.given.get("prompts", ()) for each in prompts.load(source)]
    for round, name, users in itertools.product(range(args.rounds), args.cases, args.users):
        case = traffic.CASES[name]
        if users > (case.most_users or users):
            continue
        tokens, seed = args.given.get("tokens", _TOKENS), f"{round} {name} {users}"
        if case.turns:
            requests = traffic.turns(case, tokens, seed, _can_chat(args.model))
        else:
            requests = traffic.requests(case, tokens, seed, None if name == "long" else own)
        # An agent's turns share the prefix cache and the memory, for one run.
        cache = uuid.uuid4().hex if case.turns else None
        load = Load(concurrency=users, seconds=args.seconds, ramp=args.ramp, cache=cache)
        for server in servers[:: -1 if round % 2 else 1]:
            run = {"server": server.name, "round": round, "case": name, "users": users}
            run |= asyncio.run(_run(server, requests, load))
            print(server.name, seed, f"{run['tokens_a_second']:.0f}", file=sys.stderr, flush=True)
            yield run


@functools.cache
def _can_chat(model: str) -> bool:
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(model).chat_template is not None


async def _run(server: Server, requests: list[Request], load: Load) -> dict[str, Any]:
    async with Api(server.url) as api:
        start, busy = time.monotonic(), time.process_time()
        figures = await measure(api, requests, load)
        busy = (time.process_time() - busy) / (time.monotonic() - start)
    if figures["errors"] or not figures["tokens_a_second"]:
        cause = next(iter(figures["errors"]), "No token arrived in time. Raise --seconds.")
        raise GraftError(f"A run on the {server.name} server failed; see {server.log}. {cause}")
    if busy > _BUSY_CLIENT:
        print("The client kept a core busy, and may have held the server back.", file=sys.stderr)
    return figures | {"client_cpu": busy}
