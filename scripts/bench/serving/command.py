"""This command measures tokens a second through real servers, while requests keep arriving.

A GPU holds only a few servers. So graft's stays up, the rivals come in waves, and each rival is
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
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from graft.client import prompts
from graft.client.ab.load import Load
from graft.client.ab.load import measure as measure_load
from graft.client.api import Api
from graft.client.prompts.request import Request
from graft.errors import GraftError
from scripts.bench import inputs
from scripts.bench.inputs import count
from scripts.bench.results import Table
from scripts.bench.serving import tables, traffic
from scripts.bench.serving.servers import (
    CHAIN,
    GRAFT,
    NO_DRAFTER,
    OTHER,
    PLAIN,
    RIVALS,
    Launcher,
    Server,
    needs_drafter,
    rivals_for,
)

_BUSY_CLIENT = 0.9  # of a core, from which the client may be what limits the throughput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_pair(parser, required=True)
    add = parser.add_argument
    add("--rivals", nargs="+", choices=RIVALS, help="stock vLLM's modes (default: all that fit)")
    add("--against", type=Path, help="another graft: its checkout, Python or PYTHONPATH folder")
    add("--users", type=count, nargs="+", default=[1, 8, 32, 64, 256])
    add("--prompts", nargs="+", help="files, chat or edit, in place of the short prompts")
    add("--tokens", type=count, default=192, help="in each answer")
    add("--rounds", type=count, default=3)
    add("--seconds", type=float, default=5, help="that count in each run")
    add("--ramp", type=float, default=2, help="seconds of load before those")
    add("--together", type=count, default=2, help="servers on the GPU at once, with graft's")
    add("--kv-gib", type=float, default=12, help="each server's KV cache")
    add("--graph-tokens", type=count, nargs=2, default=[2048, 2048], metavar=("DECODE", "PREFILL"))
    add("--memory", type=int, default=0, metavar="TOKENS", help="graft's, of earlier answers")
    add("--server-args", default="", metavar="FLAGS", help="more flags for every server")
    add("--graft-args", default="", metavar="FLAGS", help="more flags for graft's alone")
    add("--start-up", action="store_true", help="measure only what starting costs")


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Table]:
    inputs.check_pair(args)
    if not (args.seconds > 0 and args.kv_gib > 0 and args.ramp >= 0):
        raise GraftError("--seconds and --kv-gib must be over 0, and --ramp at least 0.")
    has_drafter = args.drafter != NO_DRAFTER
    if not has_drafter and (unfit := [*filter(needs_drafter, args.rivals or ())]):
        raise GraftError(f"The rival {unfit[0]} needs a --drafter.")
    cases = inputs.read_cases(traffic.Case, args, every=True)
    own = [each for source in args.prompts or () for each in prompts.load(source)]
    loads = [
        (name, users)
        for name, users in itertools.product(cases, args.users)
        if users <= (cases[name].most_users or users)
    ]
    if not loads:
        raise GraftError("Every number in --users is over the most_users of these cases.")
    launcher = Launcher(args, folder)
    if args.start_up:
        names = (CHAIN if has_drafter else PLAIN, GRAFT)
        yield tables.start_up([_start_up_cost(launcher, name) for name in names])
        return
    rivals = [OTHER] if args.against else []
    rivals += args.rivals or ([] if args.against else rivals_for(args.model, has_drafter))
    runs: list[tables.Run] = []
    with (
        (args.out / "serving.jsonl").open("a", buffering=1) as record,
        closing(_waves(args, launcher, rivals)) as waves,
    ):
        for wave, servers in enumerate(waves):
            for round, (name, users) in itertools.product(range(args.rounds), loads):
                beaten = tables.beaten(runs, name, users) if round else set()
                order = [each for each in servers if each.name not in beaten]
                if len(order) == 1:
                    continue
                seed, order = f"{round} {name} {users}", order[:: -1 if round % 2 else 1]
                for run in _take_turns(args, order, cases[name], own, users, seed):
                    runs.append(run | {"wave": wave, "round": round, "case": name, "users": users})
                    print(json.dumps(runs[-1]), file=record)
    if not runs:
        raise GraftError(f"No rival started. The logs are in {args.out}.")
    method = tables.method(args, cases, set(rivals) - {run["server"] for run in runs})
    other = launcher.grafts.get(OTHER)
    yield from tables.summarise(runs, method, other.commit if other else None)


def _start_up_cost(launcher: Launcher, name: str) -> dict[str, Any]:
    with closing(launcher.start(name, [])) as server:
        return {"server": name, **server.wait()}


def _waves(
    args: argparse.Namespace, launcher: Launcher, names: list[str]
) -> Generator[list[Server], None, None]:
    """Each wave is graft's server and those of the next rivals that start."""
    flags, at_once = _same_for_all(args), max(1, args.together - 1)
    with closing(launcher.start(GRAFT, flags)) as ours:
        for first in range(0, len(names), at_once):
            with ExitStack() as stack:
                rivals = [
                    stack.enter_context(closing(launcher.start(name, flags)))
                    for name in names[first : first + at_once]
                ]
                ours.wait()
                if ready := [rival for rival in rivals if _has_started(rival)]:
                    yield [ours, *ready]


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
        "kv-cache-memory-bytes": int(args.kv_gib * 2**30),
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


def _take_turns(
    args: argparse.Namespace,
    servers: list[Server],
    case: traffic.Case,
    own: list[prompts.Prompt],
    users: int,
    seed: str,
) -> Iterator[dict[str, Any]]:
    """Every server gets the same requests."""
    if case.turns:
        requests = traffic.turns(case, args.tokens, seed, _can_chat(args.model))
    else:
        requests = traffic.requests(case, args.tokens, seed, own)
    # An agent's turns share the prefix cache and the memory, for one run.
    cache = uuid.uuid4().hex if case.turns else None
    load = Load(concurrency=users, seconds=args.seconds, ramp=args.ramp, cache=cache)
    for server in servers:
        figures = asyncio.run(_run(server, requests, load))
        print(server.name, seed, f"{figures['tokens_a_second']:.0f}", file=sys.stderr, flush=True)
        yield {"server": server.name} | figures


@functools.cache
def _can_chat(model: str) -> bool:
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(model).chat_template is not None


async def _run(server: Server, requests: list[Request], load: Load) -> dict[str, Any]:
    from scripts.bench.serving.busy import gpu_busy  # imports torch

    async with Api(server.url) as api:
        start, busy = time.monotonic(), time.process_time()
        window = gpu_busy(load.ramp, load.seconds or 0)
        figures, gpu = await asyncio.gather(measure_load(api, requests, load), window)
        busy = (time.process_time() - busy) / (time.monotonic() - start)
    if figures["errors"] or not figures["tokens_a_second"]:
        cause = next(iter(figures["errors"]), "No token arrived in time. Raise --seconds.")
        raise GraftError(f"A run on the {server.name} server failed; see {server.log}. {cause}")
    if busy > _BUSY_CLIENT:
        print("The client kept a core busy, and may have held the server back.", file=sys.stderr)
    return figures | {"client_cpu": busy, "gpu_busy": gpu}
