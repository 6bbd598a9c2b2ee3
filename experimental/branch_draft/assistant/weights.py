"""The kernel reads vLLM's own weights and KV cache, if it can run the model.

Uses vllm.model_executor.models.gemma4_mtp.Gemma4MTP
Uses vllm.model_executor.models.gemma4_mtp.Gemma4MTPDecoderLayer
Uses vllm.model_executor.layers.hierarchical_lm_head.HierarchicalLMHead
Uses vllm.model_executor.layers.rotary_embedding.RotaryEmbedding
"""

from typing import Any

import torch
import triton.language as tl

from .state import Layer, Model

_LARGEST = {"hidden size": 512, "head size": 512, "centroids": 4096, "scored tokens": 8192}


def why_not(assistant: Any, choices: int) -> str | None:
    """A reason is returned if the kernel cannot run this Gemma4MTP module, and None if it can."""
    head, body = assistant.masked_embedding, assistant.model
    if head is None:
        return "it has no centroid head"
    dtype, layers = assistant.lm_head.weight.dtype, [each.self_attn for each in body.layers]
    reasons = {
        "it is quantized": assistant.quant_config is not None
        or getattr(body.embed_tokens, "weight", torch.empty(0, dtype=torch.int8)).dtype != dtype,
        "its KV cache is quantized": any(each.attn.kv_cache.dtype != dtype for each in layers),
        "its attention has biases": body.config.attention_bias,
        "its attention has a soft cap": any(each.attn.impl.logits_soft_cap for each in layers),
        "it rotates part of a head": any(
            each.rotary_emb.cos_sin_cache.shape[1] != each.head_dim for each in layers
        ),
        "its activation is not GELU": body.config.hidden_activation != "gelu_pytorch_tanh",
        f"it scores fewer than {choices} tokens": head.num_selected < choices,
        "it opens only one centroid": head.centroid_intermediate_top_k < 2,
    }
    sizes = [
        ("hidden size", body.hidden_size),
        *(("head size", each.head_dim) for each in layers),
        ("centroids", head.num_centroids),
        ("scored tokens", head.num_selected),
    ]
    for name, size in sizes:
        is_odd = size.bit_count() > 1 or size > _LARGEST[name]
        reasons[f"its {name} ({size}) must be a power of 2, up to {_LARGEST[name]}"] = is_odd
    return next((reason for reason, holds in reasons.items() if holds), None)


def model_of(assistant: Any) -> Model:
    head, body = assistant.masked_embedding, assistant.model
    is_suppressed = torch.zeros_like(head.token_ordering, dtype=torch.bool)
    if assistant._suppress_idx is not None:
        is_suppressed[assistant._suppress_idx] = True
    return Model(
        embeddings=body.embed_tokens.weight,
        embedding_scale=body.normalizer,
        pre_projection=body.pre_projection.weight,
        layers=tuple(map(_layer_of, body.layers)),
        norm=body.norm.weight,
        post_projection=body.post_projection.weight,
        centroids=head.centroids.weight,
        members=head.token_ordering,
        head=assistant.lm_head.weight,
        is_suppressed=is_suppressed,
        HIDDEN=tl.constexpr(body.hidden_size),
        BACKBONE=tl.constexpr(body.backbone_hidden_size),
        HEADS=tl.constexpr(body.config.num_attention_heads),
        CENTROIDS=tl.constexpr(head.num_centroids),
        MEMBERS=tl.constexpr(head.vocab_size_per_centroid),
        OPENED=tl.constexpr(head.centroid_intermediate_top_k),
        EPSILON=tl.constexpr(body.config.rms_norm_eps),
    )


def _layer_of(layer: Any) -> Layer:
    attention, mlp, cache = layer.self_attn, layer.mlp, layer.self_attn.attn.kv_cache
    return Layer(
        input_norm=layer.input_layernorm.weight,
        query=attention.q_proj.weight,
        query_norm=attention.q_norm.weight,
        rotations=attention.rotary_emb.cos_sin_cache,
        cache=cache,
        output=attention.o_proj.weight,
        attention_norm=layer.post_attention_layernorm.weight,
        mlp_input_norm=layer.pre_feedforward_layernorm.weight,
        gate_and_up=mlp.gate_up_proj.weight,
        down=mlp.down_proj.weight,
        mlp_norm=layer.post_feedforward_layernorm.weight,
        scalar=layer.layer_scalar,
        HEAD=tl.constexpr(attention.head_dim),
        SHARING=tl.constexpr(attention.num_heads // cache.shape[1]),
        INNER=tl.constexpr(mlp.down_proj.weight.shape[1]),
        WINDOW=tl.constexpr(attention.attn.sliding_window or 0),
        PAGE=tl.constexpr(cache.shape[2]),
        PAGE_STRIDE=tl.constexpr(cache.stride(0)),
        KV_HEAD_STRIDE=tl.constexpr(cache.stride(1)),
        TOKEN_STRIDE=tl.constexpr(cache.stride(2)),
    )
