"""One kernel marks a step's dead rows and counts them, in place of some thirty launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _mark_kernel(
    dead_ptr: tl.tensor,
    live_ptr: tl.tensor,
    total_ptr: tl.tensor,
    is_padding_ptr: tl.tensor,
    margins_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    input_ids_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    start, end = tl.load(starts_ptr + request), tl.load(starts_ptr + request + 1)
    live, dead = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(start, end, BLOCK):
        row = first + tl.arange(0, BLOCK)
        is_row = row < end
        is_node = is_row & (row > start)
        is_dead = is_node & (tl.load(margins_ptr + row, is_node, 0.0) < 0)
        index = tl.load(indices_ptr + row, is_row, 0)
        is_draft = tl.load(input_ids_ptr + index, is_node, -1) >= 0
        tl.store(dead_ptr + row, is_dead, is_row)
        tl.store(is_padding_ptr + index, is_dead, is_row)
        live += (is_draft & ~is_dead).to(tl.int32)
        dead += (is_draft & is_dead).to(tl.int32)
    tl.store(live_ptr + request, tl.sum(live))
    tl.atomic_add(total_ptr, tl.sum(dead).to(tl.int64))


def mark_dead(
    margins: Tensor,  # [logit rows], in float32: a draft is dead if its margin is negative
    cu_num_logits: Tensor,  # [requests + 1]
    logits_indices: Tensor,  # [logit rows]: each one's row in the batch
    input_ids: Tensor,  # [tokens]: a drafter pads with -1, which is no draft
    is_padding: Tensor,  # [tokens]: gets the dead rows
    total: Tensor,  # [1]: gains the dead drafts
) -> tuple[Tensor, Tensor]:
    """The result says which logit rows are dead, and how many live drafts each request has."""
    dead = torch.empty_like(margins, dtype=torch.bool)
    live = total.new_empty(len(cu_num_logits) - 1)
    rows = (margins, cu_num_logits, logits_indices, input_ids)
    _mark_kernel[(len(live),)](dead, live, total, is_padding, *rows, 64)
    return dead, live
