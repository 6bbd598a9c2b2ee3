"""The readers of all file formats share these limits and helpers."""

from collections.abc import Iterator
from typing import IO, Any

from graft.errors import GraftError

MAX_BYTES = 64 << 20  # for one record
MAX_DEPTH = 100  # Python's own nesting limit depends on the caller's stack.

# A record comes with its place, such as "a.csv, line 3". A broken one's value is a GraftError.
Records = Iterator[tuple[str, Any]]


def lines(text: IO[str], name: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_BYTES + 1), ""), 1):
        place = f"{name}, line {number}"
        if len(line) > MAX_BYTES:
            raise GraftError(too_long(place))
        yield place, line


def too_long(place: str) -> str:
    return f"{place} is over the limit of {MAX_BYTES >> 20} MiB for one request."


def too_deep(place: str) -> str:
    return f"{place} is nested over the limit of {MAX_DEPTH} levels."


def require_shallow(record: Any, place: str) -> None:
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, (dict, list))]):
            return
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    raise GraftError(too_deep(place))
