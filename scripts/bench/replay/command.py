"""This command counts tokens a step with no drafter, on Spec-Bench's six tasks. It needs no GPU.

The model runs in Transformers, and the drafts come from graft's and stock vLLM's own code.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from graft import emulator
from graft.errors import GraftError
from scripts.bench import inputs
from scripts.bench.results import Row, Table

if TYPE_CHECKING:
    from scripts.bench.replay.trees import Answer

_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest are chats
_BATCH, _WRITTEN_ANSWER, _WRITING_TEMPERATURE = 72, 160, 0.8


class Case(BaseModel, extra="forbid"):
    title: str
    method: str = ""
    model: str
    dtype: Literal["float32", "bfloat16"] = "float32"
    table_tokens: PositiveInt  # that the model writes for the shared table
    questions: PositiveInt  # of each task, evenly spaced
    tokens: PositiveInt  # in an answer, at most
    temperatures: list[NonNegativeFloat] = Field(min_length=1)
    nodes: PositiveInt = 63


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--table", type=Path, help="keeps the table of successors between runs")


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Table]:
    cases, tasks = inputs.read_cases(Case, args), _read_tasks(args.questions)
    os.environ.update(emulator.ENVIRONMENT)
    for name, case in cases.items():
        yield Table(
            name=name,
            command=f"replay --cases {name} --questions question.jsonl",
            rows=list(_rows(case, tasks, args.table or folder / name)),
            ratios={"successors": "stock suffix"},
            **case.model_dump(include={"title", "method"}),
        )


def _read_tasks(path: Path) -> dict[str, list[str]]:
    tasks = defaultdict(list)
    try:
        for line in filter(str.strip, path.read_text("utf-8-sig").split("\n")):
            question = json.loads(line)
            task = question["category"] if question["category"] in _TASKS else "chat"
            tasks[task].append(question["turns"][0])
    except (ValueError, LookupError, TypeError) as error:
        raise GraftError(f"{path} is not Spec-Bench's file of questions: {error!r}") from None
    return tasks


def _rows(case: Case, tasks: dict[str, list[str]], kept: Path) -> Iterator[Row]:
    import torch  # slow to import
    from transformers import AutoTokenizer

    from graft.emulator import interpreter
    from graft.experimental.tree.successors import counting, table, topics
    from scripts.bench.replay.model import Target
    from scripts.bench.replay.suffix import with_suffixes
    from scripts.bench.replay.trees import Replay

    interpreter.install()
    torch.manual_seed(0)
    target, tokenizer = Target(case.model, case.dtype), AutoTokenizer.from_pretrained(case.model)

    def encode(chat: Any) -> list[int]:
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return list(tokens)

    if not kept.exists():
        writings: list[counting.Writing] = []
        chats = map(encode, topics.built_in_prompts())
        while sum(len(each.tokens) for each in writings) < case.table_tokens:
            batch = list(itertools.islice(chats, _BATCH))
            writings += target.write(batch, _WRITTEN_ANSWER, _WRITING_TEMPERATURE)
        table.save(counting.count(writings), kept, case.model)

    asked = [
        (task, encode([{"role": "user", "content": text}]))
        for index in range(case.questions)
        for task, texts in tasks.items()
        for text in [texts[(2 * index + 1) * len(texts) // (2 * case.questions)]]
    ]
    for temperature in case.temperatures:
        load = (target, [prompt for _, prompt in asked], temperature, case.tokens, case.nodes)
        answers = Replay(*load, table.load(kept, case.model)).run()
        columns = {
            "stock suffix": with_suffixes(answers),
            "lookup": Replay(*load, None).run(answers),
            "successors": answers,
        }
        for task in (*tasks, "all"):
            own = [task in (each, "all") for each, _ in asked]
            yield {"temperature": temperature, "task": task} | {
                name: _tokens_a_step(list(itertools.compress(each, own)))
                for name, each in columns.items()
            }


def _tokens_a_step(answers: list[Answer]) -> float:
    tokens = sum(len(each.tokens) - 1 for each in answers)
    return round(tokens / max(1, sum(each.steps for each in answers)), 2)
