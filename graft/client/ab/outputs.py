"""Compares two sides' greedy outputs."""

from dataclasses import dataclass
from typing import Any

from graft.client.ab.load import in_flight, request_for
from graft.client.api import Api
from graft.client.prompts import Prompt
from graft.errors import GraftError

_RUNNERS_UP = 5
_CONTEXT = 12  # tokens shown before a difference


@dataclass
class Token:
    id: int
    text: str
    best: dict[str, float]  # logprobs, by text


Output = list[Token]


async def greedy_outputs(
    api: Api, prompts: list[Prompt], options: dict[str, Any], concurrency: int
) -> list[Output | GraftError]:
    async def ask(prompt: Prompt) -> Output:
        wanted = {"logprobs": _RUNNERS_UP}
        if not isinstance(prompt, str):
            wanted = {"logprobs": True, "top_logprobs": _RUNNERS_UP}
        fixed = options | wanted | {"temperature": 0, "return_token_ids": True}
        choice = (await api.json(*request_for(prompt, fixed)))["choices"][0]
        logprobs = choice["logprobs"]
        if isinstance(prompt, str):
            texts, best = logprobs["tokens"], logprobs["top_logprobs"]
        else:
            texts = [each["token"] for each in logprobs["content"]]
            best = [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]}
                for each in logprobs["content"]
            ]
        return [Token(*each) for each in zip(choice["token_ids"], texts, best, strict=True)]

    return await in_flight(ask, prompts, concurrency)


def first_difference(a: Output, b: Output) -> dict[str, Any] | None:
    """Where two outputs first differ, or None if they are equal.

    `gap` is the distance between the two tokens' logprobs, on the side where it is wider. It is
    None if an output has ended, or if a side does not list both tokens among its best.
    """
    pairs = list(zip(a, b, strict=False))
    index = next((i for i, (one, other) in enumerate(pairs) if one.id != other.id), len(pairs))
    if index == len(a) == len(b):
        return None
    gap = None
    if index < len(pairs):
        one, other = pairs[index]
        if all(each.text in side.best for each in (one, other) for side in (one, other)):
            gap = max(abs(side.best[one.text] - side.best[other.text]) for side in (one, other))
    return {
        "token": index + 1,
        "before": "".join(each.text for each in a[max(0, index - _CONTEXT) : index]),
        "texts": [side[index].text if index < len(side) else None for side in (a, b)],
        "gap": gap,
    }


def compare(a: list[Output | GraftError], b: list[Output | GraftError]) -> dict[str, Any]:
    found = {
        number: first_difference(one, other)
        for number, (one, other) in enumerate(zip(a, b, strict=True), 1)
        if isinstance(one, list) and isinstance(other, list)
    }
    differences = [{"prompt": number} | each for number, each in found.items() if each]
    return {
        "compared": len(found),
        "equal": len(found) - len(differences),
        "differences": differences,
        "errors": [[str(each) for each in side if isinstance(each, GraftError)] for side in (a, b)],
    }
