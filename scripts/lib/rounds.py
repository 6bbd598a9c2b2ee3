"""Boots several engines, and compares their step costs in interleaved rounds.

All engines stay up and take turns in each round, so that drift in the machine hits them alike.
"""

import argparse
import statistics
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Any

from graft import cli
from scripts.lib.stock import stock_environment
from scripts.lib.timed_engine import TimedEngine

STOCK = "stock"
Round = dict[str, dict[str, Any]]  # what each engine measured, by its name


def add_arguments(parser: argparse.ArgumentParser, context: list[int]) -> None:
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--context", type=int, nargs="+", default=context)
    parser.add_argument("--rounds", type=int, default=5)


def common_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": max(args.context) + 1024,
        "max_num_seqs": max(args.batch),
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": 3 << 30,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }


def compare_with_stock(
    args: argparse.Namespace,
    folder: Path,
    arguments: dict[str, Any],  # for vllm.LLM
    variants: dict[str, dict[str, str]],  # the environment of each patched engine, by name
) -> None:
    arguments = common_arguments(args) | arguments
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(closing(TimedEngine(arguments, variables, folder / name)))
            for name, variables in ({STOCK: stock_environment(folder)} | variants).items()
        }
        for engine in engines.values():
            engine.boot()
        for batch in args.batch:
            for context in args.context:
                _compare(engines, batch, context, args.rounds)


def set_control(path: Path, words: str) -> None:
    with redirect_stdout(None):
        assert cli.main(["ctl", "--control", str(path), *words.split()]) == 0


def take_turns(engines: dict[str, TimedEngine], rounds: int, *load: int) -> list[Round]:
    """`load` is for `TimedEngine.measure`. One more round comes first, to warm up."""
    return [
        {name: engine.measure(*load) for name, engine in engines.items()} for _ in range(1 + rounds)
    ][1:]


def ratio_to_stock(runs: list[Round], name: str) -> float:
    return statistics.median(run[name]["ms"] / run[STOCK]["ms"] for run in runs)


def _compare(engines: dict[str, TimedEngine], batch: int, context: int, rounds: int) -> None:
    runs = take_turns(engines, rounds, batch, context)
    print(f"\nbatch {batch}, context {context}: medians of {rounds} rounds")
    print(f"{'':<22}{'drafts':>7}{'ms':>8}{'range':>14}{'ratio':>8}  tokens equal stock's")
    for name in engines:
        times = [run[name]["ms"] for run in runs]
        ratio = ratio_to_stock(runs, name)
        equal = sum(run[name]["tokens"] == run[STOCK]["tokens"] for run in runs)
        print(
            f"{name:<22}{runs[0][name]['drafts']:>7.0f}{statistics.median(times):>8.2f}"
            f"{f'{min(times):.2f}-{max(times):.2f}':>14}{ratio:>8.3f}  {equal} of {rounds}",
            flush=True,
        )
