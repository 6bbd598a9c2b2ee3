"""Torch stands in for the mixing of a model's residual streams, which vLLM has only in bfloat16."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import mhc


@functools.cache
def install() -> None:
    mhc.MHCPreOp.forward_native = _before_a_layer
    mhc.MHCFusedPostPreOp.forward_native = _between_layers


def _before_a_layer(
    operator: Any,
    residual: Tensor,  # [tokens, streams, hidden]
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
    **unused: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result is each stream's share of the layer's output, the streams' mix, and its input."""
    streams, flat = residual.shape[1], residual.flatten(1)
    sizes = torch.tensor([streams, streams, streams**2])
    logits = torch.rms_norm(flat, flat.shape[1:], eps=rms_eps) @ fn.T
    read, write, mix = (logits * hc_scale.repeat_interleave(sizes) + hc_base).split([*sizes], 1)
    mix = mix.unflatten(1, (streams, streams)).softmax(2) + hc_sinkhorn_eps
    for turn in range(2 * sinkhorn_repeat - 1):  # columns first and last
        mix = mix / (mix.sum(1 + turn % 2, True) + hc_sinkhorn_eps)
    inputs = torch.einsum("ts,tsh->th", read.sigmoid() + hc_pre_eps, residual)
    if norm_weight is not None:
        inputs = torch.rms_norm(inputs, inputs.shape[1:], norm_weight, norm_eps)
    return hc_post_mult_value * write.sigmoid()[:, :, None], mix, inputs


def _between_layers(
    operator: Any,
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    residual = comb_res_mix.mT @ residual + post_layer_mix * x[:, None]
    return residual, *_before_a_layer(operator, residual, *args, **kwargs)
