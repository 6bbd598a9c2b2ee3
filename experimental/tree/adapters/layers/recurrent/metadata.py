"""`RecurrentMetadataBuilder` describes a batch to recurrent layers, for any kind of graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.worker.utils import AttentionGroup

from ....batch import Layout
from ....layers.recurrent.sequences import Sequences
from ....layers.rows import TreeRows
from ....trees import Trees
from ..metadata import TreeMetadata, TreeMetadataBuilder


class RecurrentMetadataBuilder(TreeMetadataBuilder):
    supports_update_block_table = True
    # With prefix caching, vLLM puts the block of each request's state here, before every build.
    mamba_aligned_state_indices: Tensor | None = None

    def __init__(self, group: AttentionGroup, layout: Callable[[], Layout], trees: Trees) -> None:
        super().__init__(group, layout, trees)
        self.checkpoints = trees.parents.new_zeros(len(trees.parents), 2)
        self.has_checkpoints = False  # in that buffer

    def build_any_batch(self, batch: CommonAttentionMetadata) -> TreeMetadata:
        metadata = super().build_any_batch(batch)
        if not metadata.rows.has_sequences:
            return metadata
        return self._with_sequences(metadata.rows, batch.mamba_prefill_checkpoints or {})

    def _with_sequences(
        self, rows: TreeRows, checkpoints: Mapping[int, tuple[int, int]]
    ) -> TreeMetadata:
        if checkpoints or self.has_checkpoints:
            table = np.zeros(self.checkpoints.shape, np.int32)
            for request, checkpoint in checkpoints.items():
                table[request] = checkpoint
            async_tensor_h2d(table, out=self.checkpoints)
            self.has_checkpoints = bool(checkpoints)
        return TreeMetadata(rows, rows.num_tokens, Sequences(rows, self.checkpoints))

    def update_block_table(self, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        """The metadata of another group is fitted to this one. Neither has a checkpoint."""
        if not isinstance(metadata, TreeMetadata):
            return self.plain_from(0).update_block_table(metadata, blk_table, slot_mapping)
        rows, tokens, rest = metadata
        rows = rows._replace(block_table=blk_table)
        if rows.has_sequences:
            return self._with_sequences(rows, {})
        if rest is not None:
            first = len(rows.seq_lens)
            own = (blk_table[first:].clone(), slot_mapping[tokens:])
            rest = self.plain_from(first).update_block_table(rest, *own)
        return TreeMetadata(rows, tokens, rest)

    def plain_from(self, request: int) -> AttentionMetadataBuilder:
        blocks = self.mamba_aligned_state_indices
        if request and blocks is not None:
            blocks = blocks[request:].clone()
        self.plain.mamba_aligned_state_indices = blocks
        return self.plain
