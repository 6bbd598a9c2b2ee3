"""Steps with trees on hybrid and sparse MLA models, beside stock vLLM's. Needs a GPU with 78 GiB.

The models have a real one's shape and random weights, and no draft is accepted. A ratio is also how
many times the stock chain's tokens a step a tree needs, in order to break even.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from graft.launch.drafter import speculative_config
from scripts.lib import rounds, shapes
from scripts.lib.stock import stock_environment
from scripts.lib.timed_engine import TimedEngine


class Case(NamedTuple):
    drafts: int  # of the stock chain, or 0 for no speculation
    control: str  # for `graft ctl`
    batch: int
    context: int = 1000
    is_count: bool = False  # of the requests that fit in the cache, in place of a step's time


class Suite(NamedTuple):
    target: dict[str, Any]
    drafter: dict[str, Any] | None  # None for the target's own MTP head
    depth: int
    nodes: int  # at most
    cases: list[Case]  # grouped by `drafts`
    cache_gib: float = shapes.LARGE_CACHE / 2**30  # that holds every batch
    tokens: int = 80  # that are timed in a round


_HYBRID = [
    *(Case(15, f"nodes {nodes}", batch) for nodes, batch in ((31, 1), (63, 1), (15, 8))),
    Case(15, "nodes 63", 48, 4000, is_count=True),
    *(Case(0, "nodes 0", batch, 256) for batch in (1, 8, 64)),
]
_LOADS = list(itertools.product((1, 8), (1000, 32000)))
_SPARSE = [Case(n, f"nodes {n}", *load) for n in (7, 15) for load in _LOADS]
_BESIDE_MTP = [
    Case(3, f"nodes {n} {cut}", *load)
    for n in (7, 15)
    for cut in ("tau 0", f"live {n // 2}")
    for load in _LOADS
]
# As many layers as an H100 would hold. With a few, a step would wait for the CPU.
_RANK = shapes.DEEPSEEK_V32_RANK | {"num_hidden_layers": 24}
_WITH_HEAD = _RANK | {"num_nextn_predict_layers": 1}
SUITES = {
    "qwen3.5": Suite(*shapes.PAIRS["qwen3.5"], 15, 63, _HYBRID),
    "nemotron-h": Suite(*shapes.PAIRS["nemotron-h"], 15, 63, _HYBRID, 16),
    "deepseek-v3.2": Suite(_RANK, shapes.DEEPSEEK_V32_DFLASH, 15, 15, _SPARSE, 11, tokens=32),
    "deepseek-v3.2-mtp": Suite(_WITH_HEAD, None, 3, 15, _BESIDE_MTP, 11, tokens=32),
}


def measure(suite: Suite, folder: Path, repeats: int) -> Iterator[tuple[Case, float, float, float]]:
    """Stock's figure, graft's, and their ratio. Stock's engines come one at a time."""
    model = shapes.write_config(folder / "target", suite.target)
    drafter = shapes.write_config(folder / "drafter", suite.drafter) if suite.drafter else model
    stock, control = stock_environment(folder), folder / "control.yaml"

    def start(name: str, drafts: int, cases: list[Case], variables: dict[str, str]) -> TimedEngine:
        _, _, batches, contexts, _ = zip(*cases, strict=True)
        arguments = rounds.common_arguments(argparse.Namespace(batch=batches, context=contexts))
        arguments |= {"model": model, "kv_cache_memory_bytes": int(suite.cache_gib * 2**30)}
        arguments["worker_extension_cls"] = "scripts.lib.bench_worker.BenchWorker"
        arguments["load_format"] = "graft_shared_experts"
        if drafts:
            arguments["speculative_config"] = speculative_config(model, drafter, drafts)
        engine = TimedEngine(arguments, variables, folder / name)
        engine.boot()
        return engine

    settings = {"GRAFT_TREE": "best-first", "GRAFT_MAX_NODES": str(suite.nodes)}
    settings |= {"GRAFT_CONTROL": str(control)} | ({} if suite.drafter else {"GRAFT_TRUNC": "0"})
    with closing(start("graft", suite.depth, suite.cases, settings)) as ours:
        for drafts, group in itertools.groupby(suite.cases, lambda case: case.drafts):
            cases = list(group)
            with closing(start("stock", drafts, cases, stock)) as theirs:
                engines = {rounds.STOCK: theirs, "graft": ours}
                # Only now, so that the first two engines boot side by side.
                for engine in engines.values() if cases[0] is suite.cases[0] else [theirs]:
                    _make_rows_differ(engine, suite)
                for case in cases:
                    rounds.set_control(control, case.control)
                    yield case, *_compare(engines, case, repeats, suite.tokens)


def _make_rows_differ(engine: TimedEngine, suite: Suite) -> None:
    engine.call_worker("scramble")
    if "n_routed_experts" in suite.target:
        engine.call_worker("draw_drafts")


def _compare(
    engines: dict[str, TimedEngine], case: Case, repeats: int, tokens: int
) -> tuple[float, float, float]:
    if case.is_count:
        other, own = (each.most_at_once(case.batch, case.context) for each in engines.values())
        return other, own, own / other
    runs = rounds.take_turns(engines, repeats, case.batch, case.context, tokens)
    theirs, ours = (statistics.median(run[name]["ms"] for run in runs) for name in engines)
    return theirs, ours, rounds.ratio_to_stock(runs, "graft")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds is at least 1")
    print(f"{'graft':<18}stock drafts  batch  context     stock     graft   ratio  unit")
    with tempfile.TemporaryDirectory() as folder:
        for case, theirs, ours, ratio in measure(SUITES[args.suite], Path(folder), args.rounds):
            load = f"{case.drafts:>12}{case.batch:>7}{case.context:>9}"
            figures = f"{theirs:>10.2f}{ours:>10.2f}{ratio:>8.3f}"
            unit = "requests that fit" if case.is_count else "ms a step"
            print(f"{case.control:<18}{load}{figures}  {unit}", flush=True)


if __name__ == "__main__":
    main()
