"""A `Table` holds the shared successors on the CPU. docs/guide/drafters.md describes its file."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from graft.errors import GraftError

RUNS = (1, 2, 4)  # tokens, as in the lookup's first three orders
WIDTH = 15
MAX_ROWS = 1 << 20
_VERSION = "1"
_MAX_BYTES = 128 << 20


class Table(NamedTuple):
    """The rows are in descending order of use, and the successors in descending order of chance."""

    runs: np.ndarray  # [rows, 4] of int32. A shorter run has -1 before it.
    tokens: np.ndarray  # [rows, WIDTH] of int32; -1 for none
    logprobs: np.ndarray  # [rows, WIDTH] of float16


def save(table: Table, path: Path, vocabulary: str) -> None:
    """`vocabulary` stands for the tokenizer. No server ever sees half a file."""
    notes = {"version": _VERSION, "vocabulary": vocabulary, "crc32": _checksum(table)}
    unfinished = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        unfinished.write_bytes(safetensors.numpy.save(table._asdict(), notes))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def load(path: Path, vocabulary: str | None = None) -> Table:
    if not path.is_file():
        raise GraftError(f"There is no table of successors at {path}. `graft learn` makes one.")
    if path.stat().st_size > _MAX_BYTES:
        raise GraftError(f"{path} is over {_MAX_BYTES >> 20} MiB, which no table of successors is.")
    try:
        with safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
            if notes.get("version") != _VERSION:
                raise GraftError(f"{path} is not a table of successors that this release can read.")
            table = Table(*map(file.get_tensor, Table._fields))
    except (SafetensorError, OSError, TypeError) as error:
        raise GraftError(f"{path} is not a table of successors: {error}") from None
    if notes.get("crc32") != _checksum(table):
        raise GraftError(f"{path} is damaged. Make it again with `graft learn`.")
    if vocabulary and notes.get("vocabulary") != vocabulary:
        raise GraftError(f"{path} was made for a model with another tokenizer.")
    return table


def _checksum(table: Table) -> str:
    total = zlib.crc32(repr([(part.dtype.name, part.shape) for part in table]).encode())
    for part in table:
        total = zlib.crc32(np.ascontiguousarray(part).data, total)
    return str(total)
