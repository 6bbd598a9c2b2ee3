"""On Hopper, leaves the context of an MLA layer's trees to FlashAttention 3.

Every node sees all of it, and it is nearly all of the work. The tree kernel then adds the nodes.

Mirrors vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAImpl.forward_mqa
"""

from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from ..attention.splits import processors_of
from ..rows import TreeRows

_TILE, _MOST_SPLITS = 64, 32  # FlashAttention's queries, and parts of a context
_WAVES = 4  # of tiles over the GPU. Each split of each query keeps its result in memory.


class FlashContexts:
    """Made once in a forward pass, for all of its layers."""

    def __init__(self, rows: TreeRows, query: Tensor, tail: Tensor, cache: Tensor) -> None:
        requests, (tokens, heads, latent), page = len(rows.lengths), query.shape, cache.shape[1]
        self.starts, self.table = rows.starts[: requests + 1], rows.block_table[:requests]
        self.lengths = (rows.lengths - self.starts.diff()).clamp_(min=0).add_(1)  # with the root
        self.most, self.longest = rows.most, self.table.shape[1] * page
        places = _WAVES * processors_of(query.device) * _TILE
        self.splits = max(1, min(_MOST_SPLITS, places // (tokens * heads)))
        self.schedule = fa_utils.get_scheduler_metadata(
            *(requests, self.most, self.longest, heads, 1, tail.shape[2], self.lengths),
            qkv_dtype=cache.dtype,
            headdim_v=latent,
            cu_seqlens_q=self.starts,
            page_size=page,
            num_splits=self.splits,
        )

    def attend(
        self,
        query: Tensor,  # [rows, heads, latent]
        tail: Tensor,  # [rows, heads, the rest of a key]
        cache: Tensor,  # [blocks, block size, latent and tail]
        output: Tensor,
        scale: float,
    ) -> Tensor:
        """Returns the `prior` of `tree_attention`."""
        latents, tails = cache[:, :, None].split([query.shape[2], tail.shape[2]], 3)
        _, log_totals = fa_utils.flash_attn_varlen_func(
            *(tail, tails, latents, self.most, self.starts, self.longest),
            q_v=query,
            seqused_k=self.lengths,
            block_table=self.table,
            softmax_scale=scale,
            out=output,
            return_softmax_lse=True,
            scheduler_metadata=self.schedule,
            num_splits=self.splits,
            fa_version=3,
        )
        return log_totals
