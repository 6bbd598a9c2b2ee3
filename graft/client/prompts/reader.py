"""Stream the requests of a file, and count the records that are left out."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from graft.client.prompts import json_files, records, shapes, tables
from graft.client.prompts.request import Request
from graft.errors import GraftError

BUILT_IN = ("chat", "edit")
FORMATS = ("jsonl", "json", "csv", "text")
_SUFFIXES = {
    **{".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"},
    **{".csv": "csv", ".tsv": "csv", ".txt": "text"},
}


class Broken(GraftError):
    """One record is wrong, and those after it can still be read."""


def path_of(source: str) -> Path:
    return Path(__file__).with_name(f"{source}.jsonl") if source in BUILT_IN else Path(source)


@dataclass
class Reader:
    format: str | None = None  # None goes by each file's suffix
    column: str = "prompt"
    skip_broken: bool = False
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    notes: list[str] = field(default_factory=list)

    def requests(self, source: str) -> Iterator[tuple[str, Request]]:
        """Yield each request with its place in the file."""
        is_empty, reason = True, ""
        shortened: set[str] = set()
        for place, record in self._records(source):
            try:
                if isinstance(record, GraftError):
                    raise record
                request = shapes.request_of(record, place, shortened.add)
            except shapes.Unreplayable as error:
                self.left_out[str(error)] += 1
                reason = f" It has only records {error}."
            except GraftError as error:
                if not self.skip_broken:
                    raise Broken(str(error)) from None
                self.left_out["broken"] += 1
                reason = f" {error}"
            else:
                is_empty = False
                yield place, request
        self.notes += [f"Of {source}, {what}." for what in shortened]
        if is_empty:
            raise GraftError(f"{source} holds no prompt.{reason}")

    def _records(self, source: str) -> records.Records:
        path = path_of(source)
        name = path.name.lower()
        by_suffix = _SUFFIXES.get(Path(name.removesuffix(".gz")).suffix)
        opener: Any = gzip.open if name.endswith(".gz") else open
        try:
            with opener(path, "rt", encoding="utf-8-sig") as text:
                match by_suffix if source in BUILT_IN else self.format or by_suffix:
                    case "jsonl":
                        yield from json_files.each_line(text, source)
                    case "json":
                        yield from json_files.each_item(text, source)
                    case "csv":
                        yield from tables.each_cell(text, source, self.column, self.notes.append)
                    case "text":
                        yield from self._texts(text, source)
                    case _:
                        raise GraftError(self._no_format(text, source))
        except UnicodeDecodeError:
            raise GraftError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise GraftError(f"{source} cannot be unpacked: {error}") from None

    def _texts(self, text: IO[str], source: str) -> records.Records:
        filled = (each for each in records.lines(text, source) if not each[1].isspace())
        for number, (place, line) in enumerate(filled):
            if number == 0 and not self.format and (other := self._looks_like(line)):
                raise GraftError(
                    f"{place} looks like {other.upper()}, but the file's name makes it plain text. "
                    f"Give --format {other}, or --format text to send each line as it is."
                )
            yield place, line.removesuffix("\n")

    def _no_format(self, text: IO[str], source: str) -> str:
        first = next((line for _, line in records.lines(text, source) if not line.isspace()), "")
        remedy = "Give --format jsonl, json or csv"
        if guess := self._looks_like(first):
            remedy = f"It looks like {guess.upper()}: give --format {guess}"
        return (
            f"The name of {source} does not say what it holds. {remedy}, "
            "or --format text to send each line as it is."
        )

    def _looks_like(self, line: str) -> str | None:
        if re.match(r'\s*\[\s*($|\{\s*("|$))', line):
            return "json"
        if re.match(r'\s*\{\s*"[^"]*"\s*:', line):
            return "jsonl"
        return "csv" if tables.header(line, self.column) else None
