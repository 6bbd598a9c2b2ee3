"""The stable top-k always gives the same ids, in the same order, for the same scores."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MAX_K = 4096
MAX_COLUMNS = 1 << 24


def stable_topk(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    """out[r] gets the ids of the k highest of scores[r, starts[r]:ends[r]].

    The ids are relative to the start, ascending, and padded with -1. The lowest id wins a tie, -0.0
    ties with 0.0, and NaN ranks below everything. Starts and ends are clamped to the row.

    Args:
        scores: [rows, columns], float32 or bfloat16.
        starts: [rows] of int32 or int64, or None for 0.
        ends: [rows] of int32 or int64.
        out: [rows, k], int32 or int64.
    """
    # Imported here, since the command line loads this package and must start quickly.
    from graft.topk.dispatch import check_and_select

    check_and_select(scores, starts, ends, out)
