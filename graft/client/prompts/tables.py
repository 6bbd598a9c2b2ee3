"""Stream one column of a CSV file."""

import csv
import itertools
from collections.abc import Callable
from typing import IO

from graft.client.prompts import records
from graft.errors import GraftError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 20  # This many lines may stand above the header.


def header(line: str, column: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the column names, if the line is a header with this column."""
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        if _names([column])[0] in (names := _names(cells)):
            # With one column, a comma or a semicolon can only be a part of the prompt.
            return delimiter if names[1:] else _NO_DELIMITER, names
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def each_cell(text: IO[str], name: str, column: str, say: Callable[[str], None]) -> records.Records:
    lines, top = (line for _, line in records.lines(text, name)), []
    for line in itertools.islice(lines, _TITLE_LINES):
        top.append(line[:200].strip())
        if found := header(line, column):
            break
    else:
        raise GraftError(
            f'{name} has no column named "{column}". It begins with '
            f"{next(filter(None, top), '')!r}. Name the prompts' column with --column, or "
            "give --format text if each line is one prompt."
        )
    (delimiter, names), (wanted,) = found, _names([column])
    if names.count(wanted) > 1:
        raise GraftError(f'{name} has more than one column named "{column}". Rename the others.')
    if others := [each for each in names if each and each != wanted]:
        say(f"Of {name}, only the column {wanted} is sent, and not {', '.join(others)}.")
    index, width = names.index(wanted), max(n for n, each in enumerate(names, 1) if each)

    csv.field_size_limit(records.MAX_BYTES)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{name}, line {len(top) + 1}"
    try:
        for row in rows:
            is_filled = bool("".join(row).strip())
            if any(_names(row[width:])) or (is_filled and len(row) <= index):
                counts = f"{place} does not have the header's {width} cells, but {len(row)}"
                yield place, GraftError(f"{counts}. Quote each cell that holds a {delimiter!r}.")
            elif is_filled and _names(row) != names:  # joined files repeat the header
                yield place, row[index] if row[index].strip() else None
            place = f"{name}, line {len(top) + rows.line_num + 1}"
    except csv.Error as error:
        raise GraftError(f"{place} has a stray or unclosed quote: {error}.") from None
