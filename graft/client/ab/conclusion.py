"""Decide whether the rounds were enough for a verdict, and whether tail latency got worse."""

import math
from typing import Any

from scipy.special import stdtrit

from graft.client.ab import verdict

INCONCLUSIVE = "inconclusive"
MAX_ROUNDS = 1000
_MARGIN = 5  # percent; the first release's ab.json has no margin
_POWER = 0.8  # The suggested number of rounds settles the question with this probability.


def of(results: dict[str, Any]) -> dict[str, Any]:
    """Derive the `conclusion` field of ab.json. Results of any release will do."""
    rows, options = results["summary"], results["options"]
    margin = options.get("margin", _MARGIN)
    unsettled = [row for row in rows if is_unsettled(row, margin)]
    needed = [
        rounds_needed(row[verdict.speed_figure(row)], options["rounds"], len(rows), margin)
        for row in unsettled
    ]
    rounds = max(filter(None, needed)) if needed and all(needed) else None
    tails = [
        {"load": verdict.load_of(row), "figure": name, "ratio": row[name]["ratio"]}
        for row in rows
        for name in worse_tails(row, margin)
    ]

    text = results["verdict"]
    if unsettled and text == verdict.NO_DIFFERENCE:
        text = INCONCLUSIVE
    if unsettled and len(unsettled) < len(rows):
        loads = f"at {unit(results)} {', '.join(f'{verdict.load_of(row):g}' for row in unsettled)}"
        text += f" {loads}" if text == INCONCLUSIVE else f", and it is {INCONCLUSIVE} {loads}"
    if tails:
        text += f", {'and' if text == verdict.SLOWER else 'but'} B's tail latency is worse"
    return {
        "text": text,
        "inconclusive": bool(unsettled or results["outputs"].get("unjudged")),
        "unsettled": [verdict.load_of(row) for row in unsettled],
        "rounds_needed": rounds,
        "worse_tails": tails,
        "margin": margin,
    }


def unit(results: dict[str, Any]) -> str:
    return "rate" if results["summary"][0].get("rate") else "concurrency"


def is_unsettled(row: dict[str, Any], margin: float) -> bool:
    """Return whether the interval holds both no change and a change of more than the margin."""
    speed, most = row[verdict.speed_figure(row)], 1 + margin / 100
    is_narrow = speed and 1 / most <= speed["low"] and speed["high"] <= most
    return row["verdict"] == verdict.NO_DIFFERENCE and not is_narrow


def worse_tails(row: dict[str, Any], margin: float) -> list[str]:
    found = {name: row[name] for name in verdict.TAILS if row.get(name)}
    return [n for n, each in found.items() if each["low"] > 1 and each["ratio"] > 1 + margin / 100]


def rounds_needed(
    speed: dict[str, float] | None, rounds: int, loads: int, margin: float
) -> int | None:
    """Estimate the rounds after which the interval excludes 1 or fits inside the margin.

    The estimate assumes that the ratio and the noise stay as they were measured.
    """
    if not speed:
        return None
    level = 1 - verdict.RISK / loads / 2
    noise = math.log(speed["high"] / speed["low"]) / 2 * rounds**0.5 / stdtrit(rounds - 1, level)
    change = abs(math.log(speed["ratio"]))
    room = max(change, math.log1p(margin / 100) - change)
    for more in range(rounds + 1, MAX_ROUNDS + 1):
        if (stdtrit(more - 1, level) + stdtrit(more - 1, _POWER)) * noise <= room * more**0.5:
            return more
    return None
