"""On Hopper, FlashAttention 3 takes the context of an MLA layer's trees, or whole sequences.

Mirrors vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAImpl.forward_mqa
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from ....layers.attention.backend import Inputs, LayerSpec
from ....layers.attention.cascade import CascadeBackend
from ....layers.attention.hopper import is_half_on_hopper
from ....layers.rows import TreeRows
from ..attention.rest import beside_trees

_TILE, _MOST_SPLITS = 64, 32  # FlashAttention's queries, and parts of a context
_WAVES = 4  # of tiles over the GPU. Each split of each query keeps its result in memory.


class _Contexts(NamedTuple):
    query_start_loc: Tensor
    seq_lens: Tensor  # of the context and the root
    block_table: Tensor
    max_seq_len: int
    num_splits: int
    schedule: Tensor | None


class FlashBackend(CascadeBackend):
    @staticmethod
    def supports(spec: LayerSpec) -> bool:
        is_built = spec.head_size in (256, 512) and spec.rope_dim == 64
        return is_built and CascadeBackend.supports(spec) and is_half_on_hopper(spec)

    def plan(self, rows: TreeRows) -> Any:
        if not rows.has_sequences:
            return super().plan(rows)
        starts, lengths = beside_trees(rows.query_start_loc, rows.seq_lens, self.trees)
        longest = rows.block_table.shape[1] * self.spec.block_size
        splits = self._splits_of(rows)
        sequences = _Contexts(starts, lengths, rows.block_table, longest, splits, None)
        return sequences, super().plan(rows._replace(has_sequences=False))

    def run(self, inputs: Inputs, rows: TreeRows, plan: Any) -> None:
        if rows.has_sequences:  # these come first, since they write to the trees' rows
            sequences, plan = plan
            self._attend(inputs, rows.num_tokens, sequences, is_causal=True)
        super().run(inputs, rows._replace(has_sequences=False), plan)

    def _splits_of(self, rows: TreeRows) -> int:
        split_rows = _WAVES * self.num_sms * _TILE // self.spec.num_heads
        return max(1, min(_MOST_SPLITS, split_rows // rows.num_tokens))

    def plan_context(self, rows: TreeRows) -> _Contexts:
        spec, requests = self.spec, len(rows.seq_lens)
        starts, table = rows.query_start_loc[: requests + 1], rows.block_table[:requests]
        seq_lens = (rows.seq_lens - starts.diff()).clamp_(min=0).add_(1)
        longest = table.shape[1] * spec.block_size
        splits = self._splits_of(rows)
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
        return self._attend(inputs, rows.max_query_len, plan, is_causal=False)

    def _attend(
        self, inputs: Inputs, max_query_len: int, plan: _Contexts, is_causal: bool
    ) -> Tensor:
        spec = self.spec
        latents, k_pe = inputs.cache[:, 0, :, None].split([spec.head_size, spec.rope_dim], 3)
        _, lse = fa_utils.flash_attn_varlen_func(
            *(
                inputs.q_pe,
                k_pe,
                latents,
                max_query_len,
                plan.query_start_loc,
                plan.max_seq_len,
            ),
            q_v=inputs.query,
            seqused_k=plan.seq_lens,
            block_table=plan.block_table,
            softmax_scale=spec.scale,
            causal=is_causal,
            out=inputs.output,
            return_softmax_lse=True,
            scheduler_metadata=plan.schedule,
            num_splits=plan.num_splits,
            fa_version=3,
        )
        return lse
