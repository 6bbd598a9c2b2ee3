"""A drafter's attention in a pass of W rows a request, where a row sees only its own branch.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
Uses vllm.model_executor.layers.attention.mla_attention.MLACommonMetadata
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention

from graft.experimental.tree.interface.kernels import Trees
from graft.experimental.tree.interface.speculators import attend, attend_latent


class Pass(NamedTuple):
    row_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests]: the context, and every branch's rows so far
    first_node: int  # of this pass; 0 if the drafter writes no KV


class BranchAttention:
    def __init__(self, drafted: Trees, width: int) -> None:
        self.drafted, self.width = drafted, width
        self.current: Pass | None = None  # None in the first pass, which has no branches

    def __call__(
        self,
        layer: Attention | MLAAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: Any,
        out: Tensor,
    ) -> bool:
        if metadata is None or self.current is None:
            return False
        row_starts, lengths, first_node = self.current
        kernel, blocks = attend, metadata
        if isinstance(layer, MLAAttention):
            kernel, blocks = attend_latent, metadata.decode
        batch = (blocks.block_table, row_starts, lengths, self.drafted)
        kernel(layer, query, out, *batch, max_rows=self.width, first_node=first_node)
        return True
