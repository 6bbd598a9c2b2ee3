"""vLLM's backend gets this metadata for the requests of a batch that have no tree.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ....batch import Layout
from ....trees import Trees

# FlashAttention keeps each split's result for every row: 1 GiB at its 32 splits of 2,048 rows.
_MOST_SPLIT_ROWS = 8192


def metadata_after(layout: Layout, metadata: Any) -> Any:
    """The metadata is cut down to the rows that follow the trees' rows."""
    rest = dataclasses.replace(
        metadata,
        num_actual_tokens=metadata.num_actual_tokens - layout.num_tokens,
        query_start_loc=metadata.query_start_loc[layout.num_trees :] - layout.num_tokens,
        # Copied, since a slice's alignment would make Triton compile the stock kernel again.
        seq_lens=metadata.seq_lens[layout.num_trees :].clone(),
        block_table=metadata.block_table[layout.num_trees :].clone(),
    )
    rest.scheduler_metadata = None  # FlashAttention's plan is for the whole batch
    # Where the images lie, whose tokens see each other: by request for Triton, by row for
    # FlashAttention. A tree needs neither, since no node is part of an image.
    if getattr(rest, "mm_prefix_range_tensor", None) is not None:
        rest.mm_prefix_range_tensor = rest.mm_prefix_range_tensor[layout.num_trees :].clone()
    if (by_row := getattr(rest, "mm_prefix_query_range_tensor", None)) is not None:
        rest.mm_prefix_query_range_tensor = by_row[layout.num_tokens :].clone()
    return rest


def beside_trees(starts: Tensor, seq_lens: Tensor, trees: Trees) -> tuple[Tensor, Tensor]:
    """The batch keeps all of its rows, since only the device knows `trees.num_trees`.

    The first request takes all the trees' rows, with one key, which leaves almost nothing to do.
    """
    count = trees.num_trees
    starts = starts.clamp(min=starts.index_select(0, count))
    starts[:1].zero_()
    return starts, seq_lens.masked_fill(torch.arange(len(seq_lens), device=count.device) < count, 1)


def metadata_beside(trees: Trees, metadata: Any) -> Any:
    starts, seq_lens = beside_trees(metadata.query_start_loc, metadata.seq_lens, trees)
    rest = dataclasses.replace(metadata, query_start_loc=starts, seq_lens=seq_lens)
    rest.scheduler_metadata = None
    if splits := getattr(rest, "max_num_splits", 0):
        rest.max_num_splits = max(2, min(splits, _MOST_SPLIT_ROWS // rest.num_actual_tokens))
    return rest
