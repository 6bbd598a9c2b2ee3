"""This command counts the tokens that a request gains in a step. It needs no GPU.

Each engine starts fresh and runs alone, with no warm-up, so graft learns from its priors on.
"""

import argparse
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from graft.client import prompts
from graft.errors import GraftError
from scripts.bench import inputs
from scripts.bench.engines.lineup import Comparison, Lineup
from scripts.bench.inputs import count
from scripts.bench.results import Row, Table
from scripts.lib import agent

_AGENT, _CONVERSATIONS = "agent", 3
Batch = tuple[list[str], list[Any]]  # the rows that it counts in, and its prompts


class Case(Comparison):
    model: str | None = None  # without one, the case needs --model
    drafter: str | None = None
    prompts: list[str] = Field(min_length=1)  # files, chat, edit or agent
    temperatures: list[NonNegativeFloat] = Field([0], min_length=1)
    tokens: PositiveInt = 96
    concurrency: PositiveInt | None = None  # by default, a set's prompts are all sent at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_pair(parser)
    add = parser.add_argument
    add("--prompts", nargs="+", help="files, chat, edit or agent (default: the case's)")
    add("--tokens", type=count, help="in each answer, at most (default: the case's)")
    add("--trunc-log", type=Path, help="where an engine with truncation logs its steps")


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Table]:
    cases, lineup = inputs.read_cases(Case, args), Lineup(args, folder)
    if args.trunc_log and args.trunc_log.exists():
        raise GraftError(f"{args.trunc_log} holds an earlier log. Give another --trunc-log.")
    for name, case in cases.items():
        if not (args.model or case.model):
            raise GraftError(f"The case {name!r} needs --model and --drafter.")
        if args.model:
            case.model, case.drafter, case.depth = args.model, args.drafter, None
        for engine in case.engines.values():
            if args.trunc_log and engine.graft and "trunc" in engine.graft:
                engine.graft = engine.graft | {"trunc_log": str(args.trunc_log)}
        weights = f"The target is {case.model}, and the drafter {case.drafter or 'is left out'}."
        yield case.table(args, name, _rows(args, lineup, case), weights)


def _rows(args: argparse.Namespace, lineup: Lineup, case: Case) -> list[Row]:
    batches = [batch for source in args.prompts or case.prompts for batch in _batches(source)]
    arguments = {"model": case.model, "max_model_len": 2048, "max_num_seqs": 16} | case.llm
    counts: dict[tuple[str, float], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for name in case.engines:
        with lineup.running(case, [name], case.drafter, arguments) as columns:
            for column, temperature, (labels, some) in itertools.product(
                columns, case.temperatures, batches
            ):
                load = (case.concurrency or len(some), temperature, args.tokens or case.tokens)
                result = column.select().ask("serve", some, *load)
                for label in labels:
                    counts[label, temperature][column.name].append(result)
    return [
        {"prompts": label, "temperature": temperature}
        | {name: _tokens_a_step(results) for name, results in columns.items()}
        for (label, temperature), columns in counts.items()
    ]


def _tokens_a_step(results: list[Row]) -> float:
    accepted, steps = (sum(each[key] for each in results) for key in ("accepted", "steps"))
    return round(1 + accepted / max(steps, 1), 2)


def _batches(source: str) -> Iterator[Batch]:
    """An agent's conversations come one by one, so that each can draw on the earlier answers."""
    if source != _AGENT:
        yield [Path(source).name], prompts.load(source)
        return
    chance = random.Random(0)
    for _ in range(_CONVERSATIONS):
        turns = agent.conversation(chance)
        yield ["under a schema", "all turns"], [each._asdict() for each in turns if each.schema]
        yield ["all turns"], [each._asdict() for each in turns if not each.schema]
