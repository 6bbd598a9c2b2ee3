"""This module makes the requests of the serving benchmark."""

import functools
import random
import sysconfig
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from graft.client.prompts import Prompt
from graft.client.prompts.request import Request
from scripts.lib import agent

_REQUESTS = 4096  # more than a run sends, so that none comes twice
_CHARACTERS_A_TOKEN = 8  # more than any tokenizer's mean. The server cuts the prompt to length.


class Case(BaseModel, extra="forbid"):
    about: str
    sampling: dict[str, Any]
    prompt_tokens: PositiveInt = 32
    takes_own_prompts: bool = True  # whether --prompts replaces its own
    turns: Literal["all", "schema"] | None = None  # an agent's, in place of prompts
    most_users: PositiveInt | None = None


def requests(case: Case, tokens: int, seed: str, own: list[Prompt]) -> list[Request]:
    """The prompts are pieces of Python's standard library, unless the user has given some."""
    fields, chance = {"max_tokens": tokens} | case.sampling, random.Random(seed)
    if own and case.takes_own_prompts:
        return [Request.of(prompt, fields) for prompt in chance.sample(own, len(own))]
    text, length = _corpus(), _CHARACTERS_A_TOKEN * case.prompt_tokens
    fields |= {"ignore_eos": True, "truncate_prompt_tokens": case.prompt_tokens}
    starts = chance.sample(range(len(text) - length), _REQUESTS)
    return [Request.of(text[start : start + length], fields) for start in starts]


def turns(case: Case, tokens: int, seed: str, is_chat: bool) -> list[Request]:
    """The requests are whole conversations, in order."""
    fields, chance = {"max_tokens": tokens} | case.sampling, random.Random(seed)
    every = (turn for _ in range(_REQUESTS // 4) for turn in agent.conversation(chance))
    return [
        Request.of(turn.messages if is_chat else turn.as_text(), fields).changed(
            structured_outputs=turn.schema and {"json": turn.schema}
        )
        for turn in every
        if turn.schema or case.turns == "all"
    ]


@functools.cache
def _corpus() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)
