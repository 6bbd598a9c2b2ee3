"""The walk finds each tree's accepted path: what the target would have sampled without drafts.

The target samples a token at every node. From the root, the walk moves to the child that holds the
sampled token, and stops where no child does.

Mirrors vllm.v1.worker.gpu.sample.gumbel.gumbel_block_argmax
Mirrors vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..noise import Noise, gumbel_noise
from ..rounding import cdiv, next_power_of_2
from ..trees import Trees

_LONGEST_RUN = 8  # of rows. Longer ones share more noise, but leave fewer programs for the GPU.


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "idx_mapping_ptr"])
def _sample_kernel(
    maxima_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    positions_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    VOCABULARY: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program finds the best token in one block of the vocabulary, for some rows of a request.

    The noise is the costly part, and rows of the same depth share it, so rows are sorted by depth.
    """
    block, request = tl.program_id(0), tl.program_id(2)
    start = tl.load(cu_num_logits_ptr + request)
    rows = tl.load(cu_num_logits_ptr + request + 1) - start
    run = tl.cdiv(rows, tl.num_programs(1))
    first = tl.program_id(1) * run
    if first >= rows:
        return
    slot = tl.load(idx_mapping_ptr + request)
    seed, is_sampled = tl.load(seeds_ptr + slot), tl.load(temperatures_ptr + slot) != 0
    node = tl.arange(0, PADDED_SIZE)
    order = node
    if is_sampled & (run > 1):
        positions = tl.load(positions_ptr + start + node, node < rows, 0).to(tl.int32)
        groups = tl.where(node < rows, positions & (PADDED_SIZE - 1), PADDED_SIZE)
        order = -tl.topk(-(groups * PADDED_SIZE + node), PADDED_SIZE) % PADDED_SIZE

    token = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    noise = tl.zeros([ROWS, BLOCK], tl.float64 if USE_FP64 else tl.float32)
    noise_position = tl.full([ROWS], -1, tl.int64)
    for first_rank in range(first, tl.minimum(first + run, rows), ROWS):
        rank = tl.minimum(first_rank + tl.arange(0, ROWS), rows - 1)
        row = start.to(tl.int64) + tl.sum(tl.where(node[None, :] == rank[:, None], order, 0), 1)
        position = tl.load(positions_ptr + row).to(tl.int64)
        logits_at = logits_ptr + row[:, None] * logits_stride + token
        logits = tl.load(logits_at, token < VOCABULARY, float("-inf")).to(tl.float32)
        if is_sampled & (tl.max((position != noise_position).to(tl.int32), 0) > 0):
            noise = gumbel_noise(token, seed, position[:, None], NOISED_ARGMAX, USE_FP64)
            noise_position = position
        # A NaN could let a lane past the vocabulary win.
        logits = tl.where(logits == logits, logits + noise, float("-inf"))
        maximum, winner = tl.max(logits, 1, return_indices=True)
        entry = row * tl.num_programs(0) + block
        tl.store(maxima_ptr + entry, maximum)
        tl.store(winners_ptr + entry, block * BLOCK + winner)


@triton.jit
def child_holding(
    token: tl.tensor, parent: tl.tensor, parents: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The result is the parent's first child that holds the token, or SIZE if none does."""
    node = tl.arange(0, parents.shape[0])
    return tl.min(tl.where((parents == parent) & (tokens == token), node, SIZE), 0)


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _walk_kernel(
    sampled_ptr: tl.tensor,
    num_sampled_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_PATH: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(idx_mapping_ptr + request)
    start = tl.load(cu_num_logits_ptr + request)
    node = tl.arange(0, PADDED_SIZE)
    is_draft = (node > 0) & (node < tl.load(cu_num_logits_ptr + request + 1) - start)
    parents = tl.load(parents_ptr + slot * SIZE + node, is_draft, -1)
    tokens = tl.load(tokens_ptr + slot * SIZE + node, is_draft, -1)

    block = tl.arange(0, PADDED_BLOCKS)
    depth = tl.arange(0, PADDED_PATH)
    sampled = tl.full([PADDED_PATH], -1, tl.int32)
    path = tl.zeros([PADDED_PATH], tl.int32)
    current = 0
    length = 0
    while (current < SIZE) & (length < PATH):
        entry = (start + current) * BLOCKS + block
        maxima = tl.load(maxima_ptr + entry, block < BLOCKS, float("-inf"))
        winners = tl.load(winners_ptr + entry, block < BLOCKS, 2**31 - 1)
        token = tl.min(tl.where(maxima == tl.max(maxima, 0), winners, 2**31 - 1), 0)
        sampled = tl.where(depth == length, token, sampled)
        path = tl.where(depth == length, current, path)
        current = child_holding(token, current, parents, tokens, SIZE)
        length += 1

    tl.store(sampled_ptr + request * PATH + depth, sampled, depth < PATH)
    tl.store(paths_ptr + slot * PATH + depth, path, depth < PATH)
    tl.store(num_sampled_ptr + request, length)


def walk(
    logits: Tensor,  # [rows, vocabulary]
    positions: Tensor,  # [rows]
    cu_num_logits: Tensor,  # [requests + 1]; a request with no drafts has one row
    idx_mapping: Tensor,  # [requests]
    trees: Trees,
    noise: Noise,
) -> tuple[Tensor, Tensor]:
    """The paths go to `trees`. The samples are returned, padded with -1, with their counts."""
    assert logits.stride(1) == 1
    requests, (rows, vocabulary), path = len(idx_mapping), logits.shape, trees.max_depth + 1
    tile_rows, block = (1, 512) if logits.is_cuda else (32, 16384)
    tile_rows = min(tile_rows, next_power_of_2(trees.size))
    block = min(block, next_power_of_2(vocabulary))
    blocks = cdiv(vocabulary, block)
    runs = cdiv(rows, requests * max(tile_rows, min(_LONGEST_RUN, rows // 4)))

    maxima = logits.new_empty(
        rows, blocks, dtype=torch.float64 if noise.use_fp64 else torch.float32
    )
    winners = logits.new_empty(rows, blocks, dtype=torch.int32)
    _sample_kernel[(blocks, runs, requests)](
        maxima,
        winners,
        logits,
        logits.stride(0),
        positions,
        cu_num_logits,
        idx_mapping,
        noise.temperatures,
        noise.seeds,
        NOISED_ARGMAX=noise.argmax,
        USE_FP64=noise.use_fp64,
        VOCABULARY=vocabulary,
        PADDED_SIZE=next_power_of_2(trees.size),
        ROWS=tile_rows,
        BLOCK=block,
        num_warps=1,
    )

    sampled = logits.new_empty(requests, path, dtype=torch.int64)
    num_sampled = logits.new_empty(requests, dtype=torch.int32)
    _walk_kernel[(requests,)](
        sampled,
        num_sampled,
        maxima,
        winners,
        cu_num_logits,
        idx_mapping,
        trees.parents,
        trees.tokens,
        trees.paths,
        SIZE=trees.size,
        PATH=path,
        BLOCKS=blocks,
        PADDED_SIZE=next_power_of_2(trees.size),
        PADDED_PATH=next_power_of_2(path),
        PADDED_BLOCKS=next_power_of_2(blocks),
        num_warps=1,
    )
    return sampled, num_sampled
