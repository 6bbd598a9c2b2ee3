"""Render a comparison as a table for the terminal, as JSON, and as one HTML file."""

import json
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from graft.client.ab import conclusion, findings, out, plots
from graft.client.ab.verdict import FIGURES, TAILS, USER_SPEED, load_of, speed_figure

_HEADERS = ["figure", "A", "B", "B / A", "interval", "verdict"]


def _figures(results: dict[str, Any]) -> list[dict[str, str]]:
    """Group the figures, with the verdict's own first. The first release stored no tails."""
    row = results["summary"][0]
    groups = [USER_SPEED | FIGURES if row.get("rate") else FIGURES]
    return [*groups, TAILS] if TAILS.keys() <= row.keys() else groups


def _rows(results: dict[str, Any]) -> list[list[str]]:
    rows, margin = [], conclusion.of(results)["margin"]
    for row in results["summary"]:
        speed = conclusion.INCONCLUSIVE if conclusion.is_unsettled(row, margin) else row["verdict"]
        said = dict.fromkeys(conclusion.worse_tails(row, margin), "B is worse")
        for name, label in (each for group in _figures(results) for each in group.items()):
            cells, first = ["-"] * 4, name == speed_figure(row)
            if each := row[name]:
                cells = [f"{each['a']:,.2f}", f"{each['b']:,.2f}", f"{each['ratio']:.3f}"]
                cells.append(f"{each['low']:.3f} to {each['high']:.3f}")
            last = speed if first else said.get(name, "")
            rows.append([f"{load_of(row):g}" * first, label, *cells, last])
    return rows


def as_text(results: dict[str, Any]) -> str:
    names = [
        f"{letter}: {side['name']}" for letter, side in zip("AB", results["sides"], strict=True)
    ]
    table = tabulate(
        _rows(results),
        [conclusion.unit(results), *_HEADERS],
        disable_numparse=True,
        colalign=("right", "left", *["right"] * 3),
    )
    found = results["outputs"]["differences"]
    widest = sorted(found, key=lambda each: -(1e9 if each["gap"] is None else each["gap"]))
    shown = list(dict.fromkeys(map(findings.difference, found[:1] + widest[:1])))
    shown += findings.unjudged(results)[:1]
    return "\n".join([*names, "", table, "", *findings.of(results), *shown])


def as_html(results: dict[str, Any]) -> str:
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    differences = map(findings.difference, results["outputs"]["differences"])
    unit = conclusion.unit(results)
    return jinja2.Template(template, autoescape=True).render(
        results,
        findings=findings.of(results),
        headers=[unit, *_HEADERS],
        rows=_rows(results),
        differences=[*differences, *findings.unjudged(results)],
        plots=[plots.svg(results, group, unit) for group in _figures(results)],
    )


def _without_answers(results: dict[str, Any]) -> dict[str, Any]:
    """Drop the text before each difference, since an answer often repeats its prompt."""
    outputs = results["outputs"]
    names = outputs.keys() & {"differences", "unjudged"}
    bare = {name: [each | {"before": ""} for each in outputs[name]] for name in names}
    return results | {"outputs": outputs | bare}


def write(results: dict[str, Any], folder: Path) -> None:
    """Print the verdict and then store it. A failure of either does not lose the other."""
    try:
        print(as_text(results), end="\n\n", flush=True)
    finally:
        stored = _without_answers(results)
        texts = {".json": json.dumps(stored, indent=1) + "\n", ".html": as_html(stored)}
        paths = out.save(
            folder, {end: text.encode(errors="replace") for end, text in texts.items()}
        )
    print(f"Written: {' and '.join(map(str, paths))}")
