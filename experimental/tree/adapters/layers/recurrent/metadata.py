"""vLLM expects a little more of a metadata builder for recurrent layers."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder

from ..metadata import TreeMetadata, TreeMetadataBuilder


class RecurrentMetadataBuilder(TreeMetadataBuilder):
    supports_update_block_table = True
    # With prefix caching, vLLM puts the block of each request's state here, before every build.
    mamba_aligned_state_indices: Tensor | None = None

    def update_block_table(self, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        """The metadata of another group of recurrent layers is fitted to this group."""
        if not isinstance(metadata, TreeMetadata):
            return self.plain_from(0).update_block_table(metadata, blk_table, slot_mapping)
        rows, tokens, rest = metadata
        if rest is not None:
            first = len(rows.seq_lens)
            own = (blk_table[first:].clone(), slot_mapping[tokens:])
            rest = self.plain_from(first).update_block_table(rest, *own)
        return TreeMetadata(rows._replace(block_table=blk_table), tokens, rest)

    def plain_from(self, request: int) -> AttentionMetadataBuilder:
        blocks = self.mamba_aligned_state_indices
        if request and blocks is not None:
            blocks = blocks[request:].clone()
        self.plain.mamba_aligned_state_indices = blocks
        return self.plain
