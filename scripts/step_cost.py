"""The cost of a decode step with trees, beside stock vLLM's DFlash chain. Needs a GPU.

By default the models have Qwen3-8B's shape and random weights, and each engine takes 22 GiB. All
engines stay up, and take turns in each round, so that drift in the machine hits them alike.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from graft.drafter import speculative_config
from scripts.shapes import QWEN3_8B, QWEN3_8B_DFLASH, write_config
from scripts.stock import stock_environment
from scripts.timed_engine import TimedEngine

STOCK = "stock chain"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, metavar=("MODEL", "DRAFTER"), help="real weights")
    parser.add_argument("--nodes", type=int, nargs="+", default=[63])
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--context", type=int, nargs="+", default=[1024])
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def engine_arguments(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    model, drafter = args.pair or (
        write_config(folder / "target", QWEN3_8B),
        write_config(folder / "drafter", QWEN3_8B_DFLASH),
    )
    return {
        "model": model,
        "speculative_config": speculative_config(model, drafter, None),
        "load_format": "auto" if args.pair else "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": max(args.context) + 1024,
        "max_num_seqs": max(args.batch),
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": 3 << 30,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }


def compare(engines: dict[str, TimedEngine], batch: int, context: int, rounds: int) -> None:
    runs = [
        {name: engine.measure(batch, context) for name, engine in engines.items()}
        for _ in range(1 + rounds)
    ][1:]
    print(f"\nbatch {batch}, context {context}: medians of {rounds} rounds")
    print(f"{'':<22}{'drafts':>7}{'ms':>8}{'range':>14}{'ratio':>8}  tokens equal stock's")
    for name in engines:
        times = [run[name]["ms"] for run in runs]
        ratio = statistics.median(run[name]["ms"] / run[STOCK]["ms"] for run in runs)
        equal = sum(run[name]["tokens"] == run[STOCK]["tokens"] for run in runs)
        print(
            f"{name:<22}{runs[0][name]['drafts']:>7.0f}{statistics.median(times):>8.2f}"
            f"{f'{min(times):.2f}-{max(times):.2f}':>14}{ratio:>8.3f}  {equal} of {rounds}",
            flush=True,
        )


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arguments = engine_arguments(args, folder)
        variants = {STOCK: stock_environment(folder), "patched, nothing on": {}}
        for nodes in args.nodes:
            variants[f"best-first {nodes}"] = {
                "GRAFT_TREE": "best-first",
                "GRAFT_NODES": str(nodes),
            }
        engines = {
            name: stack.enter_context(closing(TimedEngine(arguments, variables, folder / name)))
            for name, variables in variants.items()
        }
        for batch in args.batch:
            for context in args.context:
                compare(engines, batch, context, args.rounds)


if __name__ == "__main__":
    main()
