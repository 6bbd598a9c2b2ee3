"""A pipeline's earlier stage has a step's samples but no logits, and finds the path from those."""

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import next_power_of_2
from ..trees import Trees
from .walk import child_holding


@triton.jit
def _retrace_kernel(
    sampled_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, BLOCK)
    slot, is_draft = tl.load(idx_mapping_ptr + request), (node > 0) & (node < SIZE)
    parents = tl.load(parents_ptr + slot * SIZE + node, is_draft, -1)
    tokens = tl.load(tokens_ptr + slot * SIZE + node, is_draft, -1)
    current = 0
    for depth in range(1, tl.load(lengths_ptr + request)):
        token = tl.load(sampled_ptr + request * SIZE + depth - 1)
        current = child_holding(token, current, parents, tokens, SIZE)
        tl.store(paths_ptr + slot * PATH + depth, current)


def retrace(
    sampled: Tensor,  # [requests or more, N + 1], as `walk` gave them
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    idx_mapping: Tensor,  # [requests]
    trees: Trees,
) -> None:
    """`trees` gets the paths that `walk` wrote on the last stage."""
    assert sampled.is_contiguous() and sampled.shape[1] == trees.size
    _retrace_kernel[(len(idx_mapping),)](
        sampled,
        lengths,
        idx_mapping,
        trees.parents,
        trees.tokens,
        trees.paths,
        SIZE=trees.size,
        PATH=trees.max_depth + 1,
        BLOCK=next_power_of_2(trees.size),
        num_warps=1,
    )
