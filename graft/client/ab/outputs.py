"""Compare two sides' greedy outputs."""

from dataclasses import dataclass
from typing import Any

from graft.errors import GraftError

_CONTEXT = 12  # tokens shown before a difference


@dataclass
class Token:
    id: int | str  # This is the text where the server gives no ids.
    text: str
    logprobs: dict[str, float]  # by text; empty if the server gives none


Output = list[Token]


def first_difference(a: Output, b: Output) -> dict[str, Any] | None:
    """Describe where two outputs first differ. Return None if they are equal.

    `gap` is the distance between the two tokens' logprobs, on the side where it is wider. It is
    None if an output has ended, or if a side does not list both tokens in its top logprobs.
    """
    pairs = list(zip(a, b, strict=False))
    index = next((i for i, (one, other) in enumerate(pairs) if one.id != other.id), len(pairs))
    if index == len(a) == len(b):
        return None
    gap = None
    if index < len(pairs):
        one, other = pairs[index]
        if all(each.text in side.logprobs for each in (one, other) for side in (one, other)):
            gap = max(
                abs(side.logprobs[one.text] - side.logprobs[other.text]) for side in (one, other)
            )
    return {
        "token": index + 1,
        "before": "".join(each.text for each in a[max(0, index - _CONTEXT) : index]),
        "texts": [side[index].text if index < len(side) else None for side in (a, b)],
        "gap": gap,
    }


def compare(a: list[Output | GraftError], b: list[Output | GraftError]) -> dict[str, Any]:
    """Compare the answers. A difference without logprobs may be a near-tie, so is `unjudged`."""
    compared = 0
    differences: list[dict[str, Any]] = []
    unjudged: list[dict[str, Any]] = []
    for number, (one, other) in enumerate(zip(a, b, strict=True), 1):
        if isinstance(one, list) and isinstance(other, list):
            compared += 1
            if found := first_difference(one, other):
                pair = [each for side in (one, other) for each in side[found["token"] - 1 :][:1]]
                has_logprobs = all(each.logprobs for each in pair)
                (differences if has_logprobs else unjudged).append({"prompt": number} | found)
    return {
        "compared": compared,
        "equal": compared - len(differences) - len(unjudged),
        "differences": differences,
        "unjudged": unjudged,
        "errors": [[each for each in side if isinstance(each, GraftError)] for side in (a, b)],
    }
