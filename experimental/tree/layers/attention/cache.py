"""Each accepted path's KV moves to the slots that a chain would have written.

The node at depth d has a number of at least d. Moving in ascending depth therefore never
overwrites a node that is still to move.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...batch import TreeBatch
from ...rounding import cdiv, next_power_of_2
from ...trees import Trees


@dataclass(frozen=True)
class CacheTable:
    """The table describes the layers' KV caches to one kernel launch, in words of four bytes."""

    entries: Tensor  # [caches, 8], in the order that the kernel loads them
    max_words: int  # of one token, over all heads

    @classmethod
    def of(cls, caches: Sequence[tuple[Tensor, int]]) -> "CacheTable":
        """Each cache is a [blocks, heads, block size, K and V] view, with its KV group."""
        entries = {}
        for cache, group in caches:
            words = cache.view(torch.int32)
            entry = [words.data_ptr(), group, *words.shape[1:], *words.stride()[:3]]
            # Layers of different groups may lie in the same memory, in different blocks.
            entries[words.data_ptr(), group] = entry
        table = torch.tensor(list(entries.values()), dtype=torch.int64)
        return cls(table.to(caches[0][0].device), int((table[:, 2] * table[:, 4]).max()))

    def commit(self, batch: TreeBatch, num_sampled: Tensor, trees: Trees) -> None:
        paths = (batch.query_start_loc, batch.tree_idx_mapping, num_sampled)
        compact_cache(self, batch.slot_mappings, *paths, trees)


@triton.jit(do_not_specialize=["slot_mappings_stride"])
def _compact_cache_kernel(
    table_ptr: tl.tensor,
    slot_mappings_ptr: tl.tensor,
    slot_mappings_stride: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    CACHES: tl.constexpr,
    PATH: tl.constexpr,
    TILE_CACHES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    cache = (tl.program_id(1) * TILE_CACHES + tl.arange(0, TILE_CACHES))[:, None]
    entry = table_ptr + tl.minimum(cache, CACHES - 1) * 8
    base = tl.load(entry).to(tl.pointer_type(tl.int32))
    slot_mappings = slot_mappings_ptr + tl.load(entry + 1) * slot_mappings_stride
    heads, block_size, head_words = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)
    block_stride, head_stride = tl.load(entry + 5), tl.load(entry + 6)
    token_stride = tl.load(entry + 7)

    word = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    head = word // head_words.to(tl.int32)
    mask = (cache < CACHES) & (head < heads)
    base += head * head_stride + (word - head * head_words)

    slot_mappings += tl.load(query_start_loc_ptr + request)
    paths_ptr += tl.load(idx_mapping_ptr + request) * PATH
    for depth in range(1, tl.load(lengths_ptr + request)):
        node = tl.load(paths_ptr + depth)
        if node != depth:
            source, target = tl.load(slot_mappings + node), tl.load(slot_mappings + depth)
            source = source // block_size * block_stride + source % block_size * token_stride
            target = target // block_size * block_stride + target % block_size * token_stride
            tl.store(base + target, tl.load(base + source, mask), mask)


def compact_cache(
    table: CacheTable,
    slot_mappings: Tensor,  # [KV groups, rows]: where each row's KV was written
    query_start_loc: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    trees: Trees,
) -> None:
    caches = len(table.entries)
    tile_caches = 1 if idx_mapping.is_cuda else next_power_of_2(caches)
    block = 512 if idx_mapping.is_cuda else next_power_of_2(table.max_words)
    grid = (len(idx_mapping), cdiv(caches, tile_caches), cdiv(table.max_words, block))
    _compact_cache_kernel[grid](
        table.entries,
        slot_mappings,
        slot_mappings.stride(0),
        query_start_loc,
        idx_mapping,
        lengths,
        trees.paths,
        CACHES=caches,
        PATH=trees.max_depth + 1,
        TILE_CACHES=tile_caches,
        BLOCK=block,
    )
