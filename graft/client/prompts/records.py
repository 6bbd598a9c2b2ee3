"""What the readers of the file formats share."""

from collections.abc import Iterator
from typing import IO, Any

from graft.errors import GraftError

MAX_BYTES = 64 << 20  # of one record

# Each record's place, such as "a.csv, line 3", and its value, or the GraftError of a broken one.
Records = Iterator[tuple[str, Any]]


def lines(text: IO[str], name: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_BYTES + 1), ""), 1):
        place = f"{name}, line {number}"
        if len(line) > MAX_BYTES:
            raise GraftError(too_long(place))
        yield place, line


def too_long(place: str) -> str:
    return f"{place} is over the limit of {MAX_BYTES >> 20} MiB for one request."
