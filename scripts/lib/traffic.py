"""The requests of the serving benchmark."""

import functools
import random
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from graft.client.prompts import Prompt
from graft.client.prompts.request import Request
from scripts.lib import agent

_REQUESTS = 4096  # more than a run sends, so that none comes twice
_CHARACTERS_A_TOKEN = 8  # more than any tokenizer's mean. The server cuts the prompt to length.


class Case(NamedTuple):
    prompt_tokens: int
    sampling: dict[str, Any]
    most_users: int | None = None  # whose prompts the KV cache holds
    turns: str | None = None  # of an agent's conversations, in place of prompts: all, or bound


_UNFILTERED = {"temperature": 1, "top_p": 1, "top_k": 0}  # over the model's own defaults
CASES = {
    "filtered": Case(32, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
    "unfiltered": Case(32, _UNFILTERED),
    "long": Case(2000, _UNFILTERED, most_users=32),
    "agent": Case(0, _UNFILTERED, most_users=64, turns="all"),
    "schema": Case(0, _UNFILTERED, most_users=64, turns="bound"),
}


def requests(case: Case, tokens: int, seed: str, own: list[Prompt] | None) -> list[Request]:
    """Pieces of Python's standard library to continue, unless the user has given prompts."""
    fields, chance = case.sampling | {"max_tokens": tokens}, random.Random(seed)
    if own:
        return [Request.of(prompt, fields) for prompt in chance.sample(own, len(own))]
    text, length = _corpus(), _CHARACTERS_A_TOKEN * case.prompt_tokens
    fields |= {"ignore_eos": True, "truncate_prompt_tokens": case.prompt_tokens}
    starts = chance.sample(range(len(text) - length), _REQUESTS)
    return [Request.of(text[start : start + length], fields) for start in starts]


def turns(case: Case, tokens: int, seed: str, is_chat: bool) -> list[Request]:
    """Whole conversations, in order. A bound turn's answer must follow a JSON schema."""
    fields, chance = case.sampling | {"max_tokens": tokens}, random.Random(seed)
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
