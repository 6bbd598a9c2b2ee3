"""This command puts a run's tables in docs/results.json, and generates the docs from that file.

A table replaces the one of its name. With no FILE, the command only generates the docs again.
"""

import argparse
import re
from pathlib import Path

from packaging.version import Version

from graft.errors import GraftError
from scripts.bench import markdown, results
from scripts.bench.machine import PACKAGES, ROOT, Machine
from scripts.bench.results import Table
from scripts.bench.serving.servers import GRAFT
from scripts.bench.serving.tables import SERVING, STOCK

RECORD = "docs/results.json"
_HEADLINE_CASES = {
    "unfiltered": "temperature 1",
    "records": "under a JSON schema",
    "brief": "400 tokens in, 96 out",
    "filtered": "temperature 0.7, top-p 0.8, top-k 20",
    "long": "temperature 1, prompts of 2,000 tokens",
}
_MARKED = re.compile(r"(?<=<!-- results -->).*?(?=<!-- /results -->)", re.DOTALL)
_OPENING = """\
# Results

<!-- `python -m scripts.bench publish` generates this page from results.json. -->

These figures compare graft with unpatched, or *stock*, vLLM. To rerun a table, give its command
to [the harness](reference/benchmarks.md), `python -m scripts.bench`. A blank was not run. Random
weights show what a step costs, and not what it gains. Times are medians, and `step` runs CUDA
graphs without torch.compile unless a table says otherwise.
"""
_DATED = "\n**graft now installs a newer vLLM, torch or Triton than some tables name.**\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="a run's bench.json")
    parser.add_argument("--tables", nargs="+", help="default: those that the page already has")
    parser.add_argument("--note", default="", help="a sentence that says what the weights are")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to write in")


def run(args: argparse.Namespace) -> None:
    tables = {table.name: table for table in results.read(args.root / RECORD)}
    if args.file:
        tables |= _chosen(args, list(tables))
    files = generate(list(tables.values()), args.root)
    for name, text in (files | {RECORD: results.encode([*tables.values()]).decode()}).items():
        (args.root / name).write_text(text, "utf-8")
        print(f"Wrote {name}.")


def generate(tables: list[Table], root: Path) -> dict[str, str]:
    """The result holds the text of each generated file, by its path under `root`."""
    is_dated = any(_is_older(table.machine, root) for table in tables)
    opening = _OPENING + _DATED * is_dated
    sections = [markdown.section(table) for table in tables]
    files = {"docs/results.md": "\n".join([opening, *sections])}
    if _MARKED.search(readme := (root / "README.md").read_text("utf-8")):
        serving = next((table for table in tables if table.name == SERVING), None)
        if serving is None:
            raise GraftError(f"The README needs the table {SERVING!r}, which {RECORD} lacks.")
        files["README.md"] = _MARKED.sub(lambda _: f"\n{_headline(serving, root)}\n", readme)
    return files


def _chosen(args: argparse.Namespace, on_the_page: list[str]) -> dict[str, Table]:
    new = {table.name: table for table in results.read(args.file)}
    names = args.tables or [name for name in new if name in on_the_page]
    if not names or not new.keys() >= set(names):
        raise GraftError(f"Name the tables with --tables. {args.file} has {', '.join(new)}.")
    for name in names:
        if new[name].settings.get("model") and not args.note:
            raise GraftError(f"The table {name!r} needs --note, to say what its weights are.")
    return {name: new[name].model_copy(update={"note": args.note}) for name in names}


def _headline(table: Table, root: Path) -> str:
    rows = [row for row in table.rows if row["case"] in _HEADLINE_CASES]
    users = sorted({row["users"] for row in rows})
    cells = {
        (row["case"], row["users"]): f"{row[GRAFT]:,} / {row[STOCK]:,} = "
        f"**{markdown.ratio(row, GRAFT, STOCK)}**"
        for row in rows
    }
    cases = [case for case in _HEADLINE_CASES if any(row["case"] == case for row in rows)]
    figures = markdown.grid(
        ["Users", *(_HEADLINE_CASES[case] for case in cases)],
        [[str(each), *(cells.get((case, each), "") for case in cases)] for each in users],
    )
    lead = "Tokens a second over HTTP, as graft's / those of stock vLLM's best mode at that load:"
    ending = markdown.paragraph(
        table.note,
        markdown.differences(table) or "This is one run of default settings.",
        markdown.measured_on(table.machine),
        "graft now installs newer versions." if _is_older(table.machine, root) else "",
    )
    return "\n\n".join([lead, figures, ending])


def _is_older(machine: Machine, root: Path) -> bool:
    locked = dict(re.findall(r"^(\S+)==(\S+)", (root / "requirements.lock").read_text(), re.M))
    used = {name: getattr(machine, name) for name in PACKAGES}
    return any(Version(each) < Version(locked[name]) for name, each in used.items() if each)
