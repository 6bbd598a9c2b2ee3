"""Turns the serving benchmark's runs into tables of medians and ratios."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from scripts.lib.servers import GRAFT, PLAIN

Run = dict[str, Any]
_LATENCIES = {
    "ms a token, p50": "token_p50_ms",
    "p99": "token_p99_ms",
    "ms to first token, p50": "first_token_p50_ms",
    "its p99": "first_token_p99_ms",
    "tokens a step": "tokens_a_step",
}


def summarise(runs: list[Run]) -> dict[str, list[dict[str, Any]]]:
    loads: dict[tuple[str, int], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        loads[run["case"], run["users"]][run["server"]].append(run)
    speeds, latencies = [], []
    for (case, users), servers in loads.items():
        load = {"case": case, "users": users}
        ratios = {
            name: _ratio(servers[GRAFT], own) for name, own in servers.items() if name != GRAFT
        }
        best = min(ratios, key=ratios.__getitem__)
        speeds.append(
            load
            | {name: _median(own, "tokens_a_second") for name, own in servers.items()}
            | {"best stock": best, "graft / best": ratios[best], "graft / plain": ratios.get(PLAIN)}
            | {"graft's estimate": _median(servers[GRAFT], "estimated_speed_up")}
        )
        for name, own in servers.items():
            figures = {title: _median(own, key) for title, key in _LATENCIES.items()}
            latencies.append(load | {"server": name} | figures)
    return {"serving: tokens a second": speeds, "serving: latency": latencies}


def _ratio(ours: list[Run], theirs: list[Run]) -> float:
    """The median over the rounds, each against graft's run beside it."""
    beside = {(run["wave"], run["round"]): run["tokens_a_second"] for run in ours}
    return statistics.median(
        beside[run["wave"], run["round"]] / run["tokens_a_second"] for run in theirs
    )


def _median(runs: Iterable[Run], key: str) -> float | None:
    values = [run[key] for run in runs if run[key] is not None]
    return statistics.median(values) if values else None
