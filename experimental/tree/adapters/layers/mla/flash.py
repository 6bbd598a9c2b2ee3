"""On Hopper, FlashAttention 3 takes the context of an MLA layer's trees.

Mirrors vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAImpl.forward_mqa
"""

from typing import NamedTuple

from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from ....layers.attention.backend import Inputs, LayerSpec
from ....layers.attention.cascade import CascadeBackend
from ....layers.attention.hopper import is_half_on_hopper
from ....layers.rows import TreeRows

_TILE, _MOST_SPLITS = 64, 32  # FlashAttention's queries, and parts of a context
_WAVES = 4  # of tiles over the GPU. Each split of each query keeps its result in memory.


class _Contexts(NamedTuple):
    query_start_loc: Tensor
    seq_lens: Tensor  # of the context and the root
    block_table: Tensor
    max_seq_len: int
    num_splits: int
    schedule: Tensor


class FlashBackend(CascadeBackend):
    @staticmethod
    def supports(spec: LayerSpec) -> bool:
        is_built = spec.head_size in (256, 512) and spec.rope_dim == 64
        return is_built and CascadeBackend.supports(spec) and is_half_on_hopper(spec)

    def plan_context(self, rows: TreeRows) -> _Contexts:
        spec, requests = self.spec, len(rows.seq_lens)
        starts, table = rows.query_start_loc[: requests + 1], rows.block_table[:requests]
        seq_lens = (rows.seq_lens - starts.diff()).clamp_(min=0).add_(1)
        longest, places = table.shape[1] * spec.block_size, _WAVES * self.num_sms * _TILE
        splits = max(1, min(_MOST_SPLITS, places // (rows.num_tokens * spec.num_heads)))
        schedule = fa_utils.get_scheduler_metadata(
            *(requests, rows.max_query_len, longest, spec.num_heads, 1, spec.rope_dim, seq_lens),
            qkv_dtype=spec.dtype,
            headdim_v=spec.head_size,
            cu_seqlens_q=starts,
            page_size=spec.block_size,
            num_splits=splits,
        )
        return _Contexts(starts, seq_lens, table, longest, splits, schedule)

    def attend_to_context(self, inputs: Inputs, rows: TreeRows, plan: _Contexts) -> Tensor:
        spec = self.spec
        latents, k_pe = inputs.cache[:, 0, :, None].split([spec.head_size, spec.rope_dim], 3)
        _, lse = fa_utils.flash_attn_varlen_func(
            *(
                inputs.q_pe,
                k_pe,
                latents,
                rows.max_query_len,
                plan.query_start_loc,
                plan.max_seq_len,
            ),
            q_v=inputs.query,
            seqused_k=plan.seq_lens,
            block_table=plan.block_table,
            softmax_scale=spec.scale,
            out=inputs.output,
            return_softmax_lse=True,
            scheduler_metadata=plan.schedule,
            num_splits=plan.num_splits,
            fa_version=3,
        )
        return lse
