"""This command prints the tables of results files, as Markdown."""

import argparse
import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from scripts.bench import results
from scripts.bench.machine import PACKAGES, Machine
from scripts.bench.results import Row, Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> None:
    for path in args.files:
        for table in results.read(path):
            print(f"{section(table)}\nSettings: {json.dumps(table.settings)}\n")


def section(table: Table) -> str:
    command = table.command and f"Rerun: `{table.command}`."
    ending = paragraph(_legend(table.ratios), measured_on(table.machine), command)
    opening = paragraph(table.method, table.note, differences(table))
    parts = (f"## {table.title}", opening, _figures(table), ending)
    return "\n\n".join(filter(None, parts)) + "\n"


def paragraph(*sentences: str) -> str:
    return " ".join(filter(None, map(str.strip, sentences)))


def differences(table: Table) -> str:
    listed = "; ".join(table.differences)
    return listed and f"The run differs from the benchmark's defaults: {listed}."


def measured_on(machine: Machine) -> str:
    """scripts.upgrade leaves vLLM's version alone in a paragraph that says "measured"."""
    labels = {"driver": "driver", **PACKAGES, "commit": "graft"}
    known = [f"{label} {v}" for name, label in labels.items() if (v := getattr(machine, name))]
    return f"Measured on {', '.join([machine.hardware, *known])}." if machine.hardware else ""


def grid(header: list[str], lines: list[list[str]]) -> str:
    rows = [f"| {' | '.join(line)} |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


def ratio(row: Row, column: str, baseline: str) -> str:
    """It divides the figures as they are shown, so a reader gets the same."""
    if row.get(column) is None or not row.get(baseline):
        return ""
    return f"{_shown(row[column]) / _shown(row[baseline]):.2f}"


def _figures(table: Table) -> str:
    columns = list(dict.fromkeys(name for row in table.rows for name in row))
    compared, cells = {*table.ratios, *table.ratios.values()}, {}
    for name in columns:
        alike = compared if name in compared else {name}
        decimals = _decimals([row.get(each) for row in table.rows for each in alike])
        cells[name] = [_cell(row.get(name), decimals) for row in table.rows]
    for name, baseline in table.ratios.items():
        for index, row in enumerate(table.rows):
            if quotient := ratio(row, name, baseline):
                cells[name][index] += f" ({quotient})"
    return grid(columns, [list(line) for line in zip(*cells.values(), strict=True)])


def _legend(ratios: dict[str, str]) -> str:
    baselines = dict.fromkeys(f"*{name}*" for name in ratios.values())
    return f"Brackets hold the ratio to {' or '.join(baselines)}." if ratios else ""


def _shown(figure: float) -> Decimal:
    """A figure keeps four significant digits, or all that come before the point."""
    return Decimal(f"{figure:.0f}" if abs(figure) >= 1000 else f"{figure:.4g}")


def _decimals(values: list[Any]) -> int:
    shown = [f"{_shown(each):f}" for each in values if isinstance(each, float)]
    return max((len(each.partition(".")[2]) for each in shown), default=0)


def _cell(value: Any, decimals: int) -> str:
    if isinstance(value, float):
        return f"{_shown(value):,.{0 if abs(value) >= 1000 else decimals}f}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)
