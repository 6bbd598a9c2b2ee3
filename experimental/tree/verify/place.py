"""Before the forward pass, each node gets a position by its depth, and a mask of its ancestors."""

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import next_power_of_2
from ..trees import Trees


@triton.jit
def _place_kernel(
    input_ids_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    is_dead_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    prefill_lengths_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    kept_idx_mapping_ptr: tl.tensor,
    num_trees_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(idx_mapping_ptr + request)
    start = tl.load(query_start_loc_ptr + request)
    context = tl.load(positions_ptr + start)
    node = tl.arange(0, BLOCK)
    # The scheduler may have kept only a prefix of the nodes.
    scheduled = node < tl.load(query_start_loc_ptr + request + 1) - start

    word = tl.arange(0, WORDS)[None, :]
    ancestors = tl.where(word == 0, 1, 0) + tl.zeros([BLOCK, WORDS], tl.int32)
    depth = tl.zeros([BLOCK], tl.int32)
    above = tl.where(scheduled, node, 0)
    while tl.max(above, 0) > 0:
        ancestors |= tl.where((above // 32)[:, None] == word, (1 << (above % 32))[:, None], 0)
        depth += (above > 0).to(tl.int32)
        above = tl.load(parents_ptr + slot * SIZE + above)

    # A request that is still in its prefill has no drafts, whatever it was padded with.
    token = tl.load(input_ids_ptr + start + node, scheduled, -1)
    token = tl.where(context < tl.load(prefill_lengths_ptr + slot), -1, token)
    if is_dead_ptr is not None:
        token = tl.where(tl.load(is_dead_ptr + start + node, scheduled, 0) != 0, -1, token)
    is_draft = scheduled & (node > 0)
    tl.store(input_ids_ptr + start + node, tl.maximum(token, 0), is_draft)
    tl.store(positions_ptr + start + node, context + depth, is_draft)

    tl.store(kept_idx_mapping_ptr + request, slot)
    tl.store(num_trees_ptr, tl.num_programs(0), request == 0)
    entry = slot * SIZE + node
    tl.store(tokens_ptr + entry, token, node < SIZE)
    tl.store(depths_ptr + entry, depth, node < SIZE)
    tl.store(ancestors_ptr + entry[:, None] * WORDS + word, ancestors, (node < SIZE)[:, None])


def place(
    input_ids: Tensor,  # [tokens]; a dead node's -1 becomes a token that can be embedded
    positions: Tensor,  # [tokens]; linear before, context + depth after
    query_start_loc: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    prefill_lengths: Tensor,  # [max_num_reqs]
    trees: Trees,
    is_dead: Tensor | None = None,  # [tokens]: rows that another experiment has cut
) -> None:
    _place_kernel[(len(idx_mapping),)](
        input_ids,
        positions,
        is_dead,
        query_start_loc,
        idx_mapping,
        prefill_lengths,
        trees.parents,
        trees.idx_mapping,
        trees.num_trees,
        trees.tokens,
        trees.depths,
        trees.ancestors,
        SIZE=trees.size,
        WORDS=trees.ancestors.shape[2],
        BLOCK=next_power_of_2(trees.size),
    )
