"""Each accepted path moves to the front of its request's rows, so that it reads as a chain.

The node at depth d has a number of at least d. Moving in ascending depth therefore never
overwrites a node that is still to move. Moving the same memory twice would corrupt it.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv, next_power_of_2
from ..trees import Trees


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _compact_rows_kernel(
    tensors: tl.tuple,
    strides: tl.tuple,
    widths: tl.tuple,
    query_start_loc_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(query_start_loc_ptr + request).to(tl.int64)
    paths_ptr += tl.load(idx_mapping_ptr + request) * PATH
    for depth in range(1, tl.load(lengths_ptr + request)):
        node = tl.load(paths_ptr + depth)
        if node != depth:
            for index in tl.static_range(len(tensors)):
                mask = column < widths[index]
                row = tl.load(tensors[index] + (start + node) * strides[index] + column, mask)
                tl.store(tensors[index] + (start + depth) * strides[index] + column, row, mask)


def compact_rows(
    tensors: Sequence[Tensor],  # each [rows] or [rows, width]
    query_start_loc: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    trees: Trees,
) -> None:
    distinct = tuple({tensor.data_ptr(): tensor for tensor in tensors}.values())
    assert all(tensor.stride(-1) == 1 for tensor in distinct)
    widths = tuple(tensor.shape[1] if tensor.dim() == 2 else 1 for tensor in distinct)
    block = 1024 if idx_mapping.is_cuda else next_power_of_2(max(widths))
    _compact_rows_kernel[(len(idx_mapping), cdiv(max(widths), block))](
        distinct,
        tuple(tensor.stride(0) for tensor in distinct),
        widths,
        query_start_loc,
        idx_mapping,
        lengths,
        trees.paths,
        PATH=trees.max_depth + 1,
        BLOCK=block,
    )
