"""This module holds the format of a results file, and reads every version of it."""

import argparse
import json
import os
import shlex
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from graft.errors import GraftError
from scripts.bench.inputs import validated
from scripts.bench.machine import Machine, this_machine

Row = dict[str, Any]
_NOT_SETTINGS = ("command", "default_of", "out")


class Table(BaseModel, extra="forbid"):
    name: str
    title: str
    method: str = ""
    note: str = ""  # about the weights, from `publish --note`
    command: str = ""  # the arguments of the harness that measure it again
    machine: Machine = Machine()
    settings: dict[str, Any] = {}
    differences: list[str] = []  # from a run of default settings
    ratios: dict[str, str] = {}  # a column, and the one to divide it by. No ratio is stored.
    rows: list[Row]

    @model_validator(mode="after")
    def _has_the_columns_of_its_ratios(self) -> Self:
        if missing := {*self.ratios, *self.ratios.values()}.difference(*self.rows):
            raise ValueError(f"a ratio names {min(missing)!r}, which is no column")
        return self


class _Version2(BaseModel, extra="forbid"):
    version: Literal[2]
    tables: list[Table]


class _Version1(BaseModel, extra="forbid"):
    version: Literal[1]
    model: str
    drafter: str | None
    emulated: bool
    rounds: int
    tables: dict[str, list[Row]]


def read(path: Path) -> list[Table]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise GraftError(f"The results in {path} cannot be read: {error}") from None
    if not (isinstance(content, dict) and content.get("version") == 1):
        return validated(_Version2, content, path).tables
    old = validated(_Version1, content, path)
    settings = old.model_dump(exclude={"version", "tables"})
    return [
        Table(name=title, title=title, settings=settings, rows=rows)
        for title, rows in old.tables.items()
    ]


def encode(tables: list[Table]) -> bytes:
    text = _Version2(version=2, tables=tables).model_dump_json(indent=1, exclude_defaults=True)
    return f"{text}\n".encode()


def stamped(table: Table, args: argparse.Namespace) -> Table:
    """The copy that is returned says what the table was measured on, and with which flags."""
    flags = {name: value for name, value in vars(args).items() if name not in _NOT_SETTINGS}
    settings = {name: _portable(value) for name, value in flags.items()}
    # Outside `serving`, each case is a table of its own, which the other cases do not change.
    subjects = [
        "model",
        "drafter",
        "trunc_log",
        "start_up",
        *["cases"] * (args.command != "serving"),
    ]
    differences = [
        _as_flag(name, settings[name])
        for name, value in flags.items()
        if name not in subjects and value != args.default_of(name)
    ]
    stamp = {"machine": this_machine(), "settings": settings, "differences": differences}
    return table.model_copy(update=stamp)


def _portable(value: Any) -> Any:
    """An absolute path loses all but its last two parts, since results are published."""
    if isinstance(value, list):
        return [_portable(each) for each in value]
    if isinstance(value, str | Path):
        return "/".join(Path(value).parts[-2:]) if os.path.isabs(value) else str(value)
    return value


def _as_flag(name: str, value: Any) -> str:
    words = [] if value is True else value if isinstance(value, list) else [value]
    return f"`{shlex.join(['--' + name.replace('_', '-'), *map(str, words)])}`"
