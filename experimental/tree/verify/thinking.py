"""The reasoning is forced to end at each node whose own path has spent the thinking budget.

Mirrors vllm.v1.worker.gpu.sample.thinking_budget._thinking_budget_kernel
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv
from ..trees import Trees
from .history import Text, ends_with

FORCED = tl.constexpr(1e9)  # the logit that vLLM gives a forced token


class Thinking(NamedTuple):
    """vLLM keeps this state for thinking budgets."""

    # By request slot:
    budgets: Tensor  # negative for none
    last_starts: Tensor  # where the text's last start marker begins, or -1
    last_ends: Tensor  # the same for the end marker
    # The markers' tokens:
    start: Tensor
    end: Tensor
    forced_end: Tensor  # what is written when the budget is spent


@triton.jit(
    do_not_specialize=["rows"],
    do_not_specialize_on_alignment=["expanded_idx_mapping_ptr", "nodes_ptr"],
)
def _thinking_kernel(
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    expanded_idx_mapping_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    budgets_ptr: tl.tensor,
    last_starts_ptr: tl.tensor,
    last_ends_ptr: tl.tensor,
    start_ptr: tl.tensor,
    end_ptr: tl.tensor,
    forced_ptr: tl.tensor,
    text_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    text_stride: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    FORCED_END: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    slot = tl.load(expanded_idx_mapping_ptr + row, row < rows, 0).to(tl.int64)
    budget = tl.load(budgets_ptr + slot, row < rows, -1)
    node = tl.load(nodes_ptr + row, budget >= 0, 0).to(tl.int32)
    parents, tokens = parents_ptr + slot * SIZE, tokens_ptr + slot * SIZE
    text, written = text_ptr + slot * text_stride, tl.load(lengths_ptr + slot)
    length = written + tl.load(depths_ptr + slot * SIZE + node, node > 0, 0)

    # A marker may end at any node of the path.
    last_start, last_end = tl.load(last_starts_ptr + slot), tl.load(last_ends_ptr + slot)
    above, reach = node, length
    while tl.max(above, 0) > 0:
        size = tl.where(above > 0, START, -1)
        is_start = ends_with(start_ptr, size, above, parents, tokens, text, written)
        last_start = tl.maximum(last_start, tl.where(is_start, reach - START, -1))
        size = tl.where(above > 0, END, -1)
        is_end = ends_with(end_ptr, size, above, parents, tokens, text, written)
        last_end = tl.maximum(last_end, tl.where(is_end, reach - END, -1))
        above, reach = tl.load(parents + above, above > 0, 0), reach - 1
    is_spent = (budget >= 0) & (last_start > last_end) & (length - last_start - START >= budget)

    # Go on from the longest part of the forced end that is there already.
    done = tl.zeros_like(node)
    for part in range(1, FORCED_END):
        size = tl.where(is_spent, part, -1)
        is_there = ends_with(forced_ptr, size, node, parents, tokens, text, written)
        done = tl.where(is_there, size, done)
    tl.store(logits_ptr + row * logits_stride + tl.load(forced_ptr + done), FORCED, is_spent)


def force_thinking_ends(
    logits: Tensor,  # [rows, vocabulary] of float32, changed in place
    expanded_idx_mapping: Tensor,  # [rows]
    nodes: Tensor,  # [rows]: each row's number in its tree
    thinking: Thinking,
    text: Text,
    trees: Trees,  # after `place`
) -> None:
    rows, tile_rows = len(logits), 32 if logits.is_cuda else 256
    _thinking_kernel[(cdiv(rows, tile_rows),)](
        logits,
        logits.stride(0),
        rows,
        expanded_idx_mapping,
        nodes,
        *thinking,
        text.tokens,
        text.lengths,
        text.tokens.stride(0),
        trees.parents,
        trees.tokens,
        trees.depths,
        START=len(thinking.start),
        END=len(thinking.end),
        FORCED_END=len(thinking.forced_end),
        SIZE=trees.size,
        ROWS=tile_rows,
        num_warps=1,
    )
