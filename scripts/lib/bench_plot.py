"""Draws throughput against concurrency."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.lib.bench_engines import ADAPTIVE, CHAIN, PLAIN, TREE


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    levels = [row["concurrency"] for row in rows]
    for name in (TREE, CHAIN, ADAPTIVE, PLAIN):
        axes.loglog(
            levels, [row[name] for row in rows], "o-" if name == TREE else ".--", label=name
        )
    axes.set_xticks(levels, map(str, levels))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="concurrent requests", ylabel="tokens a second")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25, which="both")
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
