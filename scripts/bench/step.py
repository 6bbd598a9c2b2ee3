"""This command times decode steps in a steady batch. The engines take turns in each round."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from graft import emulator
from graft.errors import GraftError
from scripts.bench import inputs
from scripts.bench.engines.lineup import Column, Comparison, Lineup
from scripts.bench.inputs import Grid, count
from scripts.bench.results import Row, Table
from scripts.lib import shapes

_TRAINED_TOKENS, _FEWEST_STEPS = 400, 12  # a trained pair gains many tokens in a step


class Pair(BaseModel, extra="forbid"):
    """It names two configs of scripts/lib/shapes.py, which get random weights."""

    target: str
    drafter: str | None = None  # the target's name stands for its own MTP head
    changes: dict[str, Any] = {}  # to the target's config; the drafter gets its longest context
    kv_gib: float = Field(3, gt=0)

    @field_validator("target", "drafter")
    @classmethod
    def _is_a_shape(cls, name: str | None) -> str | None:
        if name and not isinstance(getattr(shapes, name, None), dict):
            raise ValueError(f"scripts/lib/shapes.py has no config {name}")
        return name

    def write(self, folder: Path) -> tuple[str, str | None]:
        model = shapes.write_config(folder / "target", getattr(shapes, self.target) | self.changes)
        if self.drafter in (None, self.target):
            return model, self.drafter and model
        longest = {name: each for name, each in self.changes.items() if "max_position" in name}
        drafter = getattr(shapes, str(self.drafter)) | longest
        return model, shapes.write_config(folder / "drafter", drafter)


class Load(BaseModel, extra="forbid"):
    batch: PositiveInt
    context: PositiveInt
    skip: str | None = None  # a column that this load leaves out


class Case(Comparison):
    pairs: dict[str, Pair] = Field(min_length=1)
    loads: Grid[Load] = Field(min_length=1)
    probe: Literal["steps", "throughput", "drafting", "prefills", "capacity"] = "steps"
    shows_tokens: bool = False  # whether `steps` also reports the drafts and the tokens of a step
    prepare: tuple[Literal["scramble", "draw_drafts", "replay"], ...] = ()  # for random weights
    tokens: PositiveInt = 200
    rounds: PositiveInt = 3
    together: PositiveInt = 2  # engines on the GPU at once

    @model_validator(mode="after")
    def _skips_its_own_columns(self) -> Self:
        if unknown := {load.skip for load in self.loads} - {None, *self.columns}:
            raise ValueError(f"a load skips {unknown.pop()!r}, which is no engine or control")
        return self


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_pair(parser)
    parser.add_argument("--rounds", type=count, help="default: the case's")
    parser.add_argument("--together", type=count, help="engines at once (default: the case's)")
    parser.add_argument("--trunc-log", type=Path, help="the acceptance that a case replays")


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Table]:
    cases = inputs.read_cases(Case, args)
    if emulator.needed() and not args.file:
        raise GraftError("The built-in cases of `step` need a GPU, and there is none.")
    if not args.model and any("replay" in case.prepare for case in cases.values()):
        _check_log(args.trunc_log)
    lineup = Lineup(args, folder)
    for name, case in cases.items():
        pairs = list(case.pairs.items())[: 1 if args.model else None]
        rows = [
            ({"model": label} if len(pairs) > 1 else {}) | row
            for label, pair in pairs
            for row in _rows(args, lineup, case, pair)
        ]
        weights = f"The weights are random, in the shape of {' and '.join(case.pairs)}."
        yield case.table(args, name, rows, weights)


def _check_log(path: Path | None) -> None:
    from scripts.bench.engines.replay import read_log  # imports torch

    if path is None:
        raise GraftError("A replay needs --trunc-log, from `acceptance --cases truncated-drafts`.")
    try:
        depth = read_log(path)[1].shape[1]
    except (ValueError, LookupError, TypeError) as error:
        raise GraftError(f"{path} is no usable --trunc-log: {error}") from None
    if depth != 15:
        raise GraftError(f"{path} must be of a drafter of depth 15.")


def _rows(args: argparse.Namespace, lineup: Lineup, case: Case, pair: Pair) -> list[Row]:
    model, drafter = (args.model, args.drafter) if args.model else pair.write(lineup.folder)
    arguments = {
        "model": model,
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "max_model_len": max(load.context for load in case.loads) + 1024,
        "max_num_seqs": max(load.batch for load in case.loads),
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": int(pair.kv_gib * 2**30),
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "worker_extension_cls": "scripts.bench.engines.worker.BenchWorker",
    } | case.llm
    arguments |= {"load_format": "auto"} if args.model else {}
    names, together = list(case.engines), args.together or case.together
    rows: dict[tuple[int, int, str], Row] = defaultdict(dict)
    for first in range(0, len(names), together):
        with lineup.running(case, names[first : first + together], drafter, arguments) as columns:
            for engine in dict.fromkeys(column.engine for column in columns):
                for method in [] if args.model else case.prepare:
                    log = [str(args.trunc_log)] if method == "replay" else []
                    engine.ask("worker", method, *log)
            for load in case.loads:
                some = [column for column in columns if column.name != load.skip]
                for (figure, name), values in _take_turns(args, case, some, load).items():
                    rows[load.batch, load.context, figure][name] = statistics.median(values)
    return [
        {"batch": batch, "context": context}
        | ({"figure": figure} if case.shows_tokens else {})
        | {name: figures[name] for name in case.columns if name in figures}
        for (batch, context, figure), figures in rows.items()
    ]


def _take_turns(
    args: argparse.Namespace, case: Case, columns: list[Column], load: Load
) -> dict[tuple[str, str], list[float]]:
    """One more round comes first, to warm up. The result is by figure and column."""
    is_trained = args.model and case.probe == "steps"
    tokens = _TRAINED_TOKENS if is_trained else case.tokens
    samples = defaultdict(list)
    for round in range(1 + (args.rounds or case.rounds)):
        for column in columns:
            figures = column.select().ask(case.probe, load.batch, load.context, tokens)
            print(column.name, load.batch, load.context, figures, file=sys.stderr, flush=True)
            if is_trained and not 0 < figures["tokens a step"] <= tokens / _FEWEST_STEPS:
                raise GraftError("The model repeats itself, and ends in too few steps to time.")
            for figure in list(figures)[: None if case.shows_tokens else 1] if round else ():
                samples[figure, column.name].append(figures[figure])
    return samples
