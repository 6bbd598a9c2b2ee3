"""This module turns the runs of the serving benchmark into tables of medians."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from scripts.bench.inputs import PAIR_FLAGS
from scripts.bench.results import Row, Table
from scripts.bench.serving.servers import GRAFT, OTHER
from scripts.bench.serving.traffic import Case

SERVING, STOCK = "serving", "stock"
Run = dict[str, Any]
_COMMAND = "serving" + PAIR_FLAGS
_BEATEN = 0.85  # of the best mode's speed. Rounds of one mode differ by less.


class _Match(NamedTuple):
    """It holds a rival's runs at one load, and those that graft made in the same wave."""

    load: Row
    rival: str
    theirs: list[Run]
    ours: list[Run]

    def rates(self, column: str) -> Row:
        sides = {column: self.theirs, GRAFT: self.ours}
        return {name: _median(runs, "tokens_a_second") for name, runs in sides.items()}

    def ratio(self) -> float:
        theirs, ours = self.rates(STOCK).values()
        return ours / theirs


def summarise(runs: list[Run], method: str, commit: str | None) -> Iterator[Table]:
    """`commit` is that of the other checkout."""
    loads = _matches(runs)
    stock = [[each for each in load if each.rival != OTHER] for load in loads]
    if best := [min(load, key=_Match.ratio) for load in stock if load]:
        yield Table(
            name=SERVING,
            title="Serving: tokens a second",
            method=f"{method} Stock is vLLM's best mode at each load.",
            command=_COMMAND,
            ratios={GRAFT: STOCK},
            rows=[each.load | {"mode": each.rival} | each.rates(STOCK) for each in best],
        )
        yield Table(
            name="latency",
            title="Serving: latency in ms",
            method="Each cell has the median and the 99th percentile. Stock is the same mode.",
            command=_COMMAND,
            rows=[each.load | _latencies(each) for each in best],
        )
    other = f"The rival `{OTHER}` is graft {commit}." if commit else ""
    yield Table(
        name="rivals",
        title="Serving: tokens a second beside each rival",
        method=f"{method} {other}",
        command=_COMMAND,
        ratios={GRAFT: "theirs"},
        rows=[_details(each) for load in loads for each in load],
    )


def beaten(runs: list[Run], case: str, users: int) -> set[str]:
    """The result is the stock modes that are too far behind at this load to need more rounds."""
    (load,) = _matches([run for run in runs if (run["case"], run["users"]) == (case, users)])
    ratios = {each.rival: each.ratio() for each in load if each.rival != OTHER}
    return {name for name, ratio in ratios.items() if _BEATEN * ratio > min(ratios.values())}


def method(args: argparse.Namespace, cases: dict[str, Case], missing: set[str]) -> str:
    text = (
        f"Each user sends a request over HTTP, reads up to {args.tokens} tokens, and sends again. "
        f"A figure is the median of {args.rounds} rounds of {args.seconds:g} seconds. "
        f"A stock mode stops early at a load where it is {1 - _BEATEN:.0%} behind another."
    )
    text += "".join(f" `{name}` is {case.about}." for name, case in cases.items())
    return text + (f" These did not start: {', '.join(sorted(missing))}." if missing else "")


def start_up(rows: list[Row]) -> Table:
    return Table(
        name="start-up",
        title="Serving: the cost of starting",
        method="Each server starts alone on the GPU, with vLLM's default flags.",
        command=f"{_COMMAND} --start-up",
        rows=rows,
    )


def _matches(runs: list[Run]) -> list[list[_Match]]:
    loads: dict[tuple[str, int], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        loads[run["case"], run["users"]][run["server"]].append(run)
    return [
        [
            _Match(
                {"case": case, "users": users},
                name,
                theirs,
                [run for run in servers[GRAFT] if run["wave"] == theirs[0]["wave"]],
            )
            for name, theirs in servers.items()
            if name != GRAFT
        ]
        for (case, users), servers in loads.items()
    ]


def _latencies(match: _Match) -> Row:
    row = {}
    for title, key in {"a token": "token", "first token": "first_token"}.items():
        for name, runs in {STOCK: match.theirs, GRAFT: match.ours}.items():
            ranks = [_median(runs, f"{key}_p{rank}_ms", 1) for rank in (50, 99)]
            row[f"{title}: {name}"] = None if None in ranks else "{:,} / {:,}".format(*ranks)
    return row


def _details(match: _Match) -> Row:
    steps = {
        "tokens a step: theirs": _median(match.theirs, "tokens_a_step", 2),
        "tokens a step: graft": _median(match.ours, "tokens_a_step", 2),
        "GPU busy %: graft": _median(match.ours, "gpu_busy", 1),
        "graft's estimated speed-up": _median(match.ours, "estimated_speed_up", 2),
    }
    return match.load | {"rival": match.rival} | match.rates("theirs") | steps


def _median(runs: list[Run], key: str, decimals: int | None = None) -> float | None:
    """Without `decimals`, a figure is rounded to a whole number if that keeps three digits."""
    if not (values := [run[key] for run in runs if run[key] is not None]):
        return None
    median = statistics.median(values)
    return round(median, decimals or (None if median >= 100 else 2))
