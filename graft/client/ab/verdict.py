"""Decide from paired rounds whether B is faster, slower, or not shown to differ."""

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
TAILS = {
    "first_token_p95_ms": "ms to first token, p95",
    "first_token_p99_ms": "ms to first token, p99",
    "token_p95_ms": "ms a token, p95",
    "token_p99_ms": "ms a token, p99",
}
USER_SPEED = {"user_tokens_a_second": "tokens a second a user"}
FASTER, SLOWER, MIXED = (
    "B is faster",
    "B is slower",
    "B is faster at some loads, and slower at others",
)
NO_DIFFERENCE = "no difference shown"
RISK = 0.05  # This is the false-positive rate, over all the loads together.


def paired(a: list[float | None], b: list[float | None], risk: float) -> dict[str, float] | None:
    """Return the geometric means, and Student's interval for B / A from each round's ratio."""
    pairs = [(one, other) for one, other in zip(a, b, strict=True) if one and other]
    if len(pairs) < 2:
        return None
    logs = [math.log(other / one) for one, other in pairs]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    mean, margin = statistics.fmean(logs), min(error * stdtrit(len(logs) - 1, 1 - risk / 2), 20)
    means = map(statistics.geometric_mean, zip(*pairs, strict=True))
    ratios = map(math.exp, (mean, mean - margin, mean + margin))
    return dict(zip(("a", "b", "ratio", "low", "high"), (*means, *ratios), strict=True))


def load_of(measured: dict[str, Any]) -> float:
    """Return the arrival rate or the concurrency of a round, or of a row of the summary."""
    return measured.get("rate") or measured["concurrency"]


def speed_figure(measured: dict[str, Any]) -> str:
    """Name the figure that decides the verdict. A fixed arrival rate fixes the throughput."""
    return "user_tokens_a_second" if measured.get("rate") else "tokens_a_second"


def summarise(rounds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one row for each load. Each round has a `side`, and a `concurrency` or `rate`."""
    levels = sorted({load_of(each) for each in rounds})
    rows = []
    for level in levels:
        a, b = (
            [each for each in rounds if (load_of(each), each["side"]) == (level, side)]
            for side in (0, 1)
        )
        row = {"concurrency": a[0]["concurrency"], "rate": a[0].get("rate")}
        for name in FIGURES | USER_SPEED | TAILS:
            risk = RISK / len(levels) / (len(TAILS) if name in TAILS else 1)
            row[name] = paired([each.get(name) for each in a], [each.get(name) for each in b], risk)
        speed = row[speed_figure(row)] or {"low": 0, "high": math.inf}
        verdict = FASTER if speed["low"] > 1 else SLOWER if speed["high"] < 1 else NO_DIFFERENCE
        rows.append(row | {"verdict": verdict})
    return rows


def overall(rows: list[dict[str, Any]]) -> str:
    shown = {row["verdict"] for row in rows} - {NO_DIFFERENCE}
    return MIXED if len(shown) > 1 else next(iter(shown), NO_DIFFERENCE)
