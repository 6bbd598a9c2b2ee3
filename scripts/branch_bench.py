"""Checks each branch against stock vLLM's chain, and times the drafting beside it. Needs a GPU.

The drafters have real shapes and random weights. Their targets have the real width and few layers.
Exits with 1 if a drafted token is more than a near-tie away from the stock drafter's.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from graft.launch.drafter import speculative_config
from scripts.lib import shapes
from scripts.lib.stock import stock_environment
from scripts.lib.timed_engine import TimedEngine

DEPTH = 7
NEAR_TIE = 0.1  # standard deviations of the drafter's scores
CASES = ((1, 1024), (4, 1024), (1, 16384))  # batch and context
_PROMPTS, _STEPS = 6, 32
Row = dict[str, Any]


class Setup(NamedTuple):
    target: dict[str, Any]
    drafter: dict[str, Any]
    trees: list[tuple[str, int]]  # builder and width
    paths: list[str]
    arguments: dict[str, Any]


_TREES = [("branches", 2), ("branches", 4), ("best-first", 4)]
SETUPS = {
    "eagle3": Setup(
        shapes.QWEN3_8B | {"num_hidden_layers": 4}, shapes.QWEN3_8B_EAGLE3, _TREES, ["loop"], {}
    ),
    "assistant": Setup(
        shapes.GEMMA4_STUB,
        shapes.GEMMA4_ASSISTANT,
        [("branches", 1), *_TREES],
        ["kernel", "loop", "auto"],
        {"attention_backend": "TRITON_ATTN"},
    ),
}


def _prompts(count: int, context: int) -> list[list[int]]:
    return [[(997 * n + 31 * i) % 9973 for i in range(context)] for n in range(count)]


class Lineup:
    """One drafter's engines: the stock chain, and one for each tree."""

    def __init__(self, name: str, folder: Path, stock: dict[str, str], stack: ExitStack) -> None:
        self.name, self.setup = name, SETUPS[name]
        model = shapes.write_config(folder / name / "target", self.setup.target)
        drafter = shapes.write_config(folder / name / "drafter", self.setup.drafter)
        arguments = self.setup.arguments | {
            "model": model,
            "speculative_config": speculative_config(model, drafter, DEPTH),
            "load_format": "graft_random",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max(context for _, context in CASES) + 256,
            "max_num_seqs": max(batch for batch, _ in CASES),
            "max_num_batched_tokens": 4096,
            "kv_cache_memory_bytes": 1 << 30,
            "gpu_memory_utilization": 0.02,
            "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
            "worker_extension_cls": "scripts.lib.branch_worker.BranchWorker",
        }

        def start(label: str, variables: dict[str, str]) -> TimedEngine:
            engine = TimedEngine(arguments, variables, folder / name / f"{label}.log")
            engine.boot()
            return stack.enter_context(closing(engine))

        self.stock, self.trees = start("stock", stock), {}
        for builder, width in self.setup.trees:
            settings = {"TREE": builder, "WIDTH": width, "NODES": DEPTH * width}
            variables = {f"GRAFT_{key}": str(value) for key, value in settings.items()}
            self.trees[builder, width] = start(f"{builder}-{width}", variables)

    def wait(self) -> None:
        for engine in (self.stock, *self.trees.values()):
            engine.call_worker("remember_stock")

    def checks(self) -> Iterator[Row]:
        prompts = _prompts(_PROMPTS, CASES[0][1])
        for path, ((builder, width), engine) in product(self.setup.paths, self.trees.items()):
            if builder != "branches" or path == "auto":
                continue
            engine.call_worker("take_path", path)
            engine.call_worker("start_recording")
            engine.serve(prompts, 1, len(prompts), 0, 2)
            gaps = []
            for prompt, drafts in zip(prompts, engine.call_worker("take_found"), strict=True):
                branches = [drafts[lane * DEPTH :][:DEPTH] for lane in range(width)]
                for lane in range(width):
                    self.stock.call_worker("start_following", branches[: lane + 1])
                    self.stock.serve([prompt], 1, 1, 0, 2)
                    gaps += self.stock.call_worker("take_found")
            row = {"drafter": self.name, "branches": width, "path": path, "tokens": len(gaps)}
            yield row | {"equal": gaps.count(0), "largest gap": max(gaps)}

    def timings(self, batch: int, context: int, rounds: int) -> Iterator[Row]:
        runs = [("stock chain", 1, "loop", self.stock)]
        runs += [
            (*tree, p, engine) for tree, engine in self.trees.items() for p in self.setup.paths
        ]
        samples, taken = defaultdict(list), {}
        for _ in range(rounds):
            for builder, width, path, engine in runs:
                engine.call_worker("take_path", path)
                engine.call_worker("start_timing", batch)
                engine.serve(_prompts(batch, context), batch, batch, 0, _STEPS)
                timing = engine.call_worker("take_timing")
                samples[builder, width, path].append(timing["ms"])
                taken[builder, width, path] = timing["path"]
        chain = statistics.median(samples[runs[0][:3]])
        for key, values in samples.items():
            (builder, width, path), ms = key, statistics.median(values)
            row = {"drafter": self.name, "batch": batch, "context": context, "tree": builder}
            path = path if path == taken[key] else f"{path}: {taken[key]}"
            yield row | {"width": width, "path": path, "ms": ms, "of stock": ms / chain}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafters", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds is at least 1")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stock = stock_environment(Path(folder))
        names = [name for name in SETUPS if name in args.drafters]
        lineups = [Lineup(name, Path(folder), stock, stack) for name in names]
        for lineup in lineups:
            lineup.wait()
        checks = [row for lineup in lineups for row in lineup.checks()]
        print(tabulate(checks, "keys", "github", floatfmt=".3f"), flush=True)
        for case in CASES:
            rows = [row for lineup in lineups for row in lineup.timings(*case, args.rounds)]
            print(f"\n{tabulate(rows, 'keys', 'github', floatfmt='.3f')}", flush=True)
    return int(not all(row["largest gap"] <= NEAR_TIE for row in checks))


if __name__ == "__main__":
    sys.exit(main())
