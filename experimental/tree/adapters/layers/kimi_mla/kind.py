"""The trees' rows take the layer's way for decodes, up to the backend.

Mirrors vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention._attention
Uses vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context, override_forward_context

from ..metadata import TreeMetadata, context_of_rest
from ..mla.kind import TreeLatentAttention, attend_absorbed


class TreeKimiAttention(TreeLatentAttention):
    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer).__module__ == "vllm.models.kimi_k3.nvidia.mla"  # slow to import

    def forward(self, layer: Any, *inputs: Any) -> bool:
        *tensors, metadata, output = inputs
        if not isinstance(metadata, TreeMetadata):
            return False
        (rows, tokens, rest), backend = metadata, self.backends[layer]
        positions, query, latent, k_pe = (each[:tokens] for each in tensors)
        context, name = get_forward_context(), layer.layer_name
        q_nope, q_pe = query.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 2)
        absorbed = torch.bmm(q_nope.transpose(0, 1), layer.get_parameter("W_UK_T")).transpose(0, 1)
        rope = (positions, layer.rotary_emb.cos_sin_cache) if layer.rotary_emb else (None, None)
        slots = context.slot_mapping[name][:tokens]
        query = layer._decode_concat_cache(absorbed, q_pe, latent, k_pe, *rope, slots)
        plan = self.per_pass.get(rows, lambda: backend.plan(rows))
        attend_absorbed(layer, backend, query, output, rows, plan)
        if rest is not None:
            others = self.per_pass.get(context, lambda: context_of_rest(context))
            with override_forward_context(others):
                layer._attention(*(each[tokens:] for each in (*tensors, output)), name)
        return True


KIND = TreeKimiAttention
