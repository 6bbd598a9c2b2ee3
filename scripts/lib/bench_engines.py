"""The engines that the benchmark compares, and what it asks of each."""

import argparse
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graft import emulator
from graft.client.prompts import Prompt
from graft.errors import GraftError
from graft.launch.drafter import speculative_config
from scripts.lib.rounds import set_control
from scripts.lib.stock import stock_environment
from scripts.lib.timed_engine import TimedEngine

TREE, PAPER, CHAIN, PLAIN = "graft", "drafter scores", "stock chain", "no speculation"
ADAPTIVE = "stock adaptive"
SIZES = (63, 127)
STEP_CASES = ((1, 1024), (1, 16384), (8, 1024))  # batch and context
_FEWEST_STEPS = 12

Key = tuple[str, tuple[Any, ...], str]  # section, case and variant
Samples = dict[Key, list[float]]


@dataclass
class Variant:
    name: str
    sections: set[str]
    speculation: dict[str, Any] | None  # changes to the stock chain's
    settings: dict[str, str] = field(default_factory=dict)  # graft's variables


VARIANTS = [
    Variant(TREE, {"steps", "throughput"}, {}, {"GRAFT_MAX_NODES": str(max(SIZES))}),
    Variant(CHAIN, {"steps", "throughput"}, {}),
    Variant(PLAIN, {"steps", "throughput"}, None),
    Variant(ADAPTIVE, {"steps", "throughput"}, {"enable_adaptive_verification": True}),
    *(Variant(f"{CHAIN} {n}", {"steps"}, {"num_speculative_tokens": n}) for n in SIZES),
    Variant("tuned scores", {"gains"}, {}, {"GRAFT_NODES": "63"}),
    Variant(PAPER, {"gains"}, {}, {"GRAFT_NODES": "63", "GRAFT_SCORES": "drafter"}),
]


@dataclass
class Job:
    key: Key
    measure: Callable[[], float]
    control: str | None = None  # for `graft ctl`, first


class Workload:
    def __init__(self, args: argparse.Namespace, sets: dict[str, list[Prompt]]) -> None:
        self.args, self.sets = args, sets
        random_ids = [[(997 * n + 31 * i) % 9973 for i in range(32)] for n in range(128)]
        self.prompts = (
            [each for some in sets.values() for each in some] if args.model else random_ids
        )

    def jobs(self, variant: Variant, engine: TimedEngine) -> Iterator[Job]:
        sections, name = variant.sections & set(self.args.sections), variant.name
        for case in STEP_CASES if "steps" in sections else ():
            step = functools.partial(self._step, engine, *case)
            if name == TREE:
                for n in SIZES:
                    yield Job(("steps", case, f"{name} {n}"), step, f"nodes {n} max_nodes 127")
            else:
                yield Job(("steps", case, name), step)
        for level in self.args.concurrency if "throughput" in sections else ():
            load = (self.prompts, level, max(2 * level, 12 if self.args.model else 2), 0)
            run = functools.partial(self._serve, engine, "tokens a second", *load)
            control = "nodes auto max_nodes 63" if name == TREE else None
            yield Job(("throughput", (level,), name), run, control)
        for source, some in self.sets.items() if "gains" in sections else ():
            for temperature in (0, 1):
                load = (some, len(some), len(some), temperature)
                run = functools.partial(self._serve, engine, "tokens a step", *load)
                yield Job(("gains", (source, temperature), name), run)

    def _step(self, engine: TimedEngine, batch: int, context: int) -> float:
        tokens = 400 if self.args.model else 64  # random weights gain one token a step
        result = engine.measure(batch, context, tokens)
        if not 0 < result["gained"] <= tokens / _FEWEST_STEPS:
            raise GraftError("The model repeats itself, and ends in too few steps to time them.")
        return result["ms"]

    def _serve(self, engine: TimedEngine, figure: str, *load: Any) -> float:
        prompts, concurrency, requests, temperature = load
        return engine.serve(prompts, concurrency, requests, temperature, self.args.tokens)[figure]


class Fleet:
    def __init__(self, model: str, drafter: str, args: argparse.Namespace, folder: Path) -> None:
        self.model, self.args, self.folder = model, args, folder
        self.chain = speculative_config(model, drafter, args.depth)
        self.stock, self.control = stock_environment(folder), folder / "control.yaml"

    def run(self, workload: Workload) -> Samples:
        samples: Samples = defaultdict(list)
        variants = [each for each in VARIANTS if each.sections & set(self.args.sections)]
        with ExitStack() as stack:
            engines = [(each, stack.enter_context(closing(self._start(each)))) for each in variants]
            for first in range(0, len(engines), self.args.together):
                wave = engines[first : first + self.args.together]
                for _, engine in wave:
                    engine.boot()
                for variant, engine in wave:
                    if gib := engine.call_worker("allocated_gib"):  # none on the emulator
                        samples["memory", (), variant.name] = [gib]
                    if not self.args.model:
                        engine.call_worker("scramble")
                self._measure([job for pair in wave for job in workload.jobs(*pair)], samples)
                for _, engine in wave:
                    engine.close()
        return samples

    def _measure(self, jobs: list[Job], samples: Samples) -> None:
        """The engines take turns on each case. A gain has no warm-up: it starts from the priors."""
        for case in dict.fromkeys(job.key[:2] for job in jobs):
            is_timed = case[0] != "gains"
            for round in range(-1, self.args.rounds) if is_timed else [0]:
                for job in (job for job in jobs if job.key[:2] == case):
                    if job.control:
                        set_control(self.control, job.control)
                    figure = job.measure()
                    print(*job.key, f"{figure:.5g}", file=sys.stderr, flush=True)
                    if round >= 0:
                        samples[job.key].append(figure)

    def _start(self, variant: Variant) -> TimedEngine:
        is_loaded = variant.sections != {"steps"}
        arguments: dict[str, Any] = {
            "model": self.model,
            "max_model_len": STEP_CASES[1][1] + 512 if "steps" in self.args.sections else 2048,
            "max_num_seqs": max(8, *self.args.concurrency) if is_loaded else 8,
            "max_num_batched_tokens": 4096,
            "kv_cache_memory_bytes": int(self.args.kv_gib * 2**30),
            "worker_extension_cls": "scripts.lib.bench_worker.BenchWorker",
            "gpu_memory_utilization": 0.02,
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        }
        if not self.args.model:
            arguments |= {"load_format": "dummy", "skip_tokenizer_init": True}
        if variant.speculation is not None:
            arguments["speculative_config"] = self.chain | variant.speculation
        variables = (
            variant.settings | {"GRAFT_TREE": "best-first"} if variant.settings else self.stock
        )
        if variant.name == TREE:
            variables |= {"GRAFT_CONTROL": str(self.control)}
        if emulator.needed():
            variables = variables | emulator.ENVIRONMENT
        return TimedEngine(
            arguments, variables, self.args.out / f"{variant.name}.log".replace(" ", "-")
        )
