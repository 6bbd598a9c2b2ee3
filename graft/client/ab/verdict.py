"""Decides, from paired rounds, whether B is faster, slower, or not shown to differ."""

import math
import statistics
from typing import Any

from scipy.special import stdtrit

FIGURES = {
    "tokens_a_second": "tokens a second",
    "first_token_ms": "ms to first token",
    "token_ms": "ms a token",
    "tokens_a_step": "tokens a step",
}
FASTER, SLOWER, MIXED = (
    "B is faster",
    "B is slower",
    "B is faster at some loads, and slower at others",
)
NO_DIFFERENCE = "no difference shown"
_RISK = 0.05  # that A against A is called different, over all the concurrencies together


def paired(a: list[float | None], b: list[float | None], risk: float) -> dict[str, float] | None:
    """Geometric means, and Student's interval for the ratio B / A, from the rounds' own ratios."""
    pairs = [(one, other) for one, other in zip(a, b, strict=True) if one and other]
    if len(pairs) < 2:
        return None
    logs = [math.log(other / one) for one, other in pairs]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    mean, margin = statistics.fmean(logs), min(error * stdtrit(len(logs) - 1, 1 - risk / 2), 20)
    means = map(statistics.geometric_mean, zip(*pairs, strict=True))
    ratios = map(math.exp, (mean, mean - margin, mean + margin))
    return dict(zip(("a", "b", "ratio", "low", "high"), (*means, *ratios), strict=True))


def summarise(rounds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for each concurrency. Each round has its `side` and its `concurrency`."""
    levels = sorted({each["concurrency"] for each in rounds})
    rows = []
    for level in levels:
        a, b = (
            [each for each in rounds if (each["concurrency"], each["side"]) == (level, side)]
            for side in (0, 1)
        )
        row = {
            name: paired(
                [each[name] for each in a], [each[name] for each in b], _RISK / len(levels)
            )
            for name in FIGURES
        }
        speed = row["tokens_a_second"] or {"low": 0, "high": math.inf}
        verdict = FASTER if speed["low"] > 1 else SLOWER if speed["high"] < 1 else NO_DIFFERENCE
        rows.append({"concurrency": level, **row, "verdict": verdict})
    return rows


def overall(rows: list[dict[str, Any]]) -> str:
    shown = {row["verdict"] for row in rows} - {NO_DIFFERENCE}
    return MIXED if len(shown) > 1 else next(iter(shown), NO_DIFFERENCE)
