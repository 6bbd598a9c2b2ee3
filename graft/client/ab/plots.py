"""Draw a comparison's charts as SVG. They hold no text of the user's, so need no escaping."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from graft.client.ab.verdict import load_of

_COLOURS = ("#6b7280", "#2563eb")


def svg(results: dict[str, Any], figures: dict[str, str], unit: str) -> str:
    levels = [load_of(row) for row in results["summary"]]
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    columns = figure.subplots(2, len(figures), sharex=True, height_ratios=(3, 2)).T
    for (values, ratios), (name, label) in zip(columns, figures.items(), strict=True):
        for side, colour in enumerate(_COLOURS):
            own = [each for each in results["rounds"] if each["side"] == side and each[name]]
            places = [levels.index(load_of(each)) + 0.2 * side - 0.1 for each in own]
            dots = [each[name] for each in own]
            values.plot(places, dots, "o", color=colour, alpha=0.6, label="AB"[side])
        for place, row in enumerate(results["summary"]):
            if each := row[name]:
                ratios.vlines(place, each["low"], each["high"], color=_COLOURS[1])
                ratios.plot(place, each["ratio"], "o", color=_COLOURS[1])
        values.set(title=label, ylim=(0, 1.08 * max(values.get_ylim()[1], 1e-3)))
        if ratios.get_ylim()[1] > 10:  # few rounds give a tail a vast interval
            ratios.set_yscale("log")
        ratios.axhline(1, color=_COLOURS[0], linewidth=1)
        ratios.set(xlabel=unit, xlim=(-0.5, len(levels) - 0.5))
        ratios.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
    columns[0][0].legend()
    columns[0][0].set_ylabel("each round")
    columns[0][1].set_ylabel("B / A, with its interval")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Creator": None, "Date": None}
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
