"""Stream JSON lines, or the items of one JSON list."""

import itertools
import json
import re
from typing import IO, Any

from graft.client.prompts import records
from graft.errors import GraftError

_CHUNK = 1 << 20
_NOT_SPACE = re.compile(r"\S")


def each_line(text: IO[str], name: str) -> records.Records:
    for place, line in records.lines(text, name):
        if not line.isspace():
            try:
                yield place, json.loads(line)
            except RecursionError:
                yield place, GraftError(records.too_deep(place))
            except ValueError as error:
                hint = " For one JSON list, give --format json." * (line.strip() == "[")
                yield place, GraftError(f"{place} is not JSON: {_cause(error)}.{hint}")


def each_item(text: IO[str], name: str) -> records.Records:
    values = _Values(text)
    no_list = f"{name} must hold a list. For a prompt on each line, use .jsonl or --format jsonl."
    if not (first := values.peek()):
        raise GraftError(f"{name} holds no prompt.")
    if not values.take("["):
        raise GraftError(f"{no_list} It begins with {first!r}.")
    for number in itertools.count(1):
        place = f"{name}, item {number}"
        if values.take("]"):
            break
        if number > 1 and not values.take(","):
            raise GraftError(f"{place} is not JSON: a comma or the closing ] is missing.")
        yield place, values.next(place)
    if values.peek():
        raise GraftError(no_list)


class _Values:
    """This decodes one JSON value after another, and holds little more than one in memory.

    Logs hold NaN, 64-bit hashes and lone surrogates, which `json` reads and ijson does not.
    """

    def __init__(self, text: IO[str]) -> None:
        self.text, self.held, self.at, self.decode = text, "", 0, json.JSONDecoder().raw_decode

    def _read_on(self) -> bool:
        rest = self.held[self.at :]
        more = self.text.read(min(max(_CHUNK, len(rest)), records.MAX_BYTES + 1 - len(rest)))
        self.held, self.at = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self.held, self.at)):
            self.at = len(self.held)
            if not self._read_on():
                return ""
        self.at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self.at += is_next
        return is_next

    def next(self, place: str) -> Any:
        self.peek()
        while True:
            try:
                value, self.at = self.decode(self.held, self.at)
                return value
            except RecursionError:
                raise GraftError(records.too_deep(place)) from None
            except ValueError as error:  # The value may only be incomplete so far.
                cause = _cause(error)
            if len(self.held) - self.at > records.MAX_BYTES:
                raise GraftError(f"{records.too_long(place)} Or it is not JSON: {cause}.")
            if not self._read_on():
                raise GraftError(f"{place} is not JSON: {cause}.")


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    near = error.doc[error.pos : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at')} at {repr(near) if near else 'its end'}"
