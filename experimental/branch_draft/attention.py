"""A drafter's attention in a pass of W rows a request, where a row sees only its own branch.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from graft.experimental.tree.interface.kernels import Trees
from graft.experimental.tree.interface.speculators import attend


class Pass(NamedTuple):
    row_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests]: the context, and every branch's rows so far
    first_node: int  # of this pass; 0 if the drafter writes no KV


class BranchAttention:
    def __init__(self, drafted: Trees, width: int) -> None:
        self.drafted, self.width = drafted, width
        self.current: Pass | None = None  # None in the first pass, which is a stock one

    def __call__(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: Any,
        out: Tensor,
    ) -> bool:
        if metadata is None or self.current is None:
            return False
        row_starts, lengths, first_node = self.current
        batch = (metadata.block_table, row_starts, lengths, self.drafted)
        attend(layer, query, out, *batch, max_rows=self.width, first_node=first_node)
        return True
