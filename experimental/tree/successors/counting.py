"""What the model wrote is averaged into a `Table`.

A run's successors are the mean of the model's distributions after it. A run that was seen only a
few times says little, so the next shorter run's successors are mixed in, as if seen once more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .table import MAX_ROWS, RUNS, WIDTH, Table


class Writing(NamedTuple):
    """The model answered one prompt so."""

    text: Sequence[int]  # the prompt, and then the answer
    # Each is [tokens of the answer, any width]: the likeliest tokens in that place
    tokens: np.ndarray
    logprobs: np.ndarray


def count(writings: Sequence[Writing]) -> Table:
    runs = np.concatenate([_runs_before_each_token(each) for each in writings])
    tokens = np.concatenate([each.tokens for each in writings])
    chances = np.exp(np.concatenate([each.logprobs for each in writings]), dtype=np.float32)
    seen = _matrix(tokens, np.nan_to_num(chances), int(tokens.max()) + 1)
    places = np.arange(len(runs))

    parts, shorter, shorter_row = [], None, places
    for length in RUNS:
        own = np.where(np.arange(-RUNS[-1], 0) >= -length, runs, -1)
        as_bytes = own.view(f"V{own.itemsize * RUNS[-1]}")[:, 0]
        _, first, row, uses = np.unique(as_bytes, True, True, True)
        sums = sparse.csr_array((np.ones(len(row), np.float32), (row, places))) @ seen
        if shorter is not None:
            sums += shorter[shorter_row[first]]
        best, totals = _largest(sums)
        means = totals / (uses + (shorter is not None))[:, None].astype(np.float32)
        shorter, shorter_row = _matrix(best, means, seen.shape[1]), row
        parts.append((own[first], best, means, uses))

    runs, best, means, uses = (np.concatenate(each) for each in zip(*parts, strict=True))
    kept = np.argsort(-uses, kind="stable")[:MAX_ROWS]
    logprobs = np.log(means[kept].clip(1e-12, 1)).astype(np.float16)
    return Table(runs[kept], best[kept], logprobs)


def _runs_before_each_token(writing: Writing) -> np.ndarray:
    text = np.array([*[-1] * RUNS[-1], *writing.text], np.int32)
    runs = np.lib.stride_tricks.sliding_window_view(text[:-1], RUNS[-1])
    return runs[len(runs) - len(writing.tokens) :]


def _matrix(tokens: np.ndarray, chances: np.ndarray, vocabulary: int) -> sparse.csr_array:
    rows, columns = np.nonzero(tokens >= 0)
    entries = (chances[rows, columns], (rows, tokens[rows, columns]))
    return sparse.csr_array(entries, (len(tokens), vocabulary))


def _largest(sums: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest entries are returned as tokens and sums, both [rows, WIDTH]."""
    row = np.repeat(np.arange(sums.shape[0]), np.diff(sums.indptr))
    # Positive floats sort as their bits do, so one integer orders by row and then by size.
    order = np.argsort(row << 32 | ~sums.data.astype(np.float32).view(np.uint32), kind="stable")
    rank = np.arange(len(row)) - sums.indptr[row]
    is_kept, size = rank < WIDTH, (sums.shape[0], WIDTH)
    tokens, totals = np.full(size, -1, np.int32), np.zeros(size, np.float32)
    at, kept = (row[is_kept], rank[is_kept]), order[is_kept]
    tokens[at], totals[at] = sums.indices[kept], sums.data[kept]
    return tokens, totals
