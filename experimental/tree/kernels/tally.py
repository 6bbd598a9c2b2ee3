"""Counts how often each node number is verified, and how often accepted."""

import triton
import triton.language as tl
from torch import Tensor

from .trees import Trees


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _tally_kernel(
    counts_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, index = tl.program_id(0), tl.arange(0, BLOCK)
    rows = tl.load(row_starts_ptr + request + 1) - tl.load(row_starts_ptr + request)
    is_accepted = index < tl.load(lengths_ptr + request)
    node = tl.load(paths_ptr + tl.load(slots_ptr + request) * PATH + index, is_accepted, 0)
    one = tl.full([BLOCK], 1, tl.int64)
    tl.atomic_add(counts_ptr + index, one, index < rows, sem="relaxed")
    tl.atomic_add(counts_ptr + SIZE + node, one, is_accepted, sem="relaxed")


def tally(
    counts: Tensor,  # [2, size] of int64, added to: verified, and accepted
    row_starts: Tensor,  # [requests + 1]
    slots: Tensor,  # [requests]
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    trees: Trees,
) -> None:
    _tally_kernel[(len(slots),)](
        counts,
        row_starts,
        slots,
        lengths,
        trees.paths,
        SIZE=trees.size,
        PATH=trees.max_depth + 1,
        BLOCK=triton.next_power_of_2(trees.size),
        num_warps=1,
    )
