"""A comparison as a table for the terminal, as JSON, and as one HTML file."""

import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from graft.client.ab.verdict import FIGURES

_HEADERS = ["concurrency", "figure", "A", "B", "B / A", "interval", "verdict"]
_COLOURS = ("#6b7280", "#2563eb")


def _rows(results: dict[str, Any]) -> list[list[str]]:
    rows = []
    for row in results["summary"]:
        for name, label in FIGURES.items():
            cells, first = ["-"] * 4, name == "tokens_a_second"
            if each := row[name]:
                cells = [f"{each['a']:,.2f}", f"{each['b']:,.2f}", f"{each['ratio']:.3f}"]
                cells.append(f"{each['low']:.3f} to {each['high']:.3f}")
            rows.append([str(row["concurrency"]) * first, label, *cells, row["verdict"] * first])
    return rows


def _difference(found: dict[str, Any]) -> str:
    a, b = ("ends" if text is None else f"has {text!r}" for text in found["texts"])
    gap = "no near-tie" if found["gap"] is None else f"logprob gap {found['gap']:.3f}"
    place = f"Prompt {found['prompt']}, token {found['token']}, after {found['before']!r}"
    return f"{place}: A {a}, and B {b} ({gap})."


def _findings(results: dict[str, Any]) -> list[str]:
    outputs = results["outputs"]
    same = f"Output: {outputs['equal']} of {outputs['compared']} greedy answers are equal"
    if outputs["differences"]:
        same += "; the rest part at near-ties" if results["outputs_agree"] else "; THEY DIFFER"
    failures = zip("AB", results["failed"], results["first_errors"], strict=True)
    failed = [f"FAILED requests on {side}: {n}. The first: {why}" for side, n, why in failures if n]
    return [f"Speed: {results['verdict']}.", f"{same}.", *(failed or ["No request failed."])]


def as_text(results: dict[str, Any]) -> str:
    names = [
        f"{letter}: {side['name']}" for letter, side in zip("AB", results["sides"], strict=True)
    ]
    table = tabulate(
        _rows(results), _HEADERS, disable_numparse=True, colalign=("right", "left", *["right"] * 3)
    )
    found = results["outputs"]["differences"]
    widest = sorted(found, key=lambda each: -(1e9 if each["gap"] is None else each["gap"]))
    shown = dict.fromkeys(map(_difference, found[:1] + widest[:1]))
    return "\n".join([*names, "", table, "", *_findings(results), *shown])


def _plots(results: dict[str, Any]) -> str:
    """The charts, as SVG. They hold none of the user's text, so they need no escaping."""
    levels = [row["concurrency"] for row in results["summary"]]
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    columns = figure.subplots(2, len(FIGURES), sharex=True, height_ratios=(3, 2)).T
    for (values, ratios), (name, label) in zip(columns, FIGURES.items(), strict=True):
        for side, colour in enumerate(_COLOURS):
            own = [each for each in results["rounds"] if each["side"] == side and each[name]]
            places = [levels.index(each["concurrency"]) + 0.2 * side - 0.1 for each in own]
            dots = [each[name] for each in own]
            values.plot(places, dots, "o", color=colour, alpha=0.6, label="AB"[side])
        for place, row in enumerate(results["summary"]):
            if each := row[name]:
                ratios.vlines(place, each["low"], each["high"], color=_COLOURS[1])
                ratios.plot(place, each["ratio"], "o", color=_COLOURS[1])
        values.set(title=label, ylim=(0, 1.08 * max(values.get_ylim()[1], 1e-3)))
        ratios.axhline(1, color=_COLOURS[0], linewidth=1)
        ratios.set(xlabel="concurrency", xlim=(-0.5, len(levels) - 0.5))
        ratios.set_xticks(range(len(levels)), [str(level) for level in levels])
    columns[0][0].legend()
    columns[0][0].set_ylabel("each round")
    columns[0][1].set_ylabel("B / A, with its interval")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Creator": None, "Date": None}
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def as_html(results: dict[str, Any]) -> str:
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        results,
        findings=_findings(results),
        headers=_HEADERS,
        rows=_rows(results),
        differences=[_difference(each) for each in results["outputs"]["differences"]],
        plots=_plots(results),
    )


def write(results: dict[str, Any], folder: Path) -> None:
    (folder / "ab.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "ab.html").write_text(as_html(results), encoding="utf-8", errors="replace")
    print(f"{as_text(results)}\n\nWritten: {folder / 'ab.json'} and {folder / 'ab.html'}")
