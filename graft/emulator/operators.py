"""Torch stands in for the compiled CUDA operators that vLLM calls with no fallback."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from graft.errors import GraftError

# The interpreter pays per program and per loop pass, not per element.
_WIDE_MOE_TILES = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}


@functools.cache
def install() -> None:
    for operator in (rms_norm, rotary_embedding, topk_softmax, moe_align_block_size, moe_sum):
        setattr(_custom_ops, operator.__name__, operator)
    torch.ops._C.silu_and_mul = silu_and_mul  # type: ignore[attr-defined]
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    triton_experts = (moe_method.UnquantizedMoeBackend.TRITON, TritonExperts)
    moe_method.select_unquantized_moe_backend = lambda *args, **kwargs: triton_experts
    fused_moe._config = _WIDE_MOE_TILES


def rms_norm(out: Tensor, values: Tensor, weight: Tensor, epsilon: float) -> None:
    # DFlash norms all its layers at once, with one row of weights for each leading index.
    while 1 < weight.dim() < values.dim():
        weight = weight.unsqueeze(1)
    torch.mul(torch.rms_norm(values, values.shape[-1:], eps=epsilon), weight, out=out)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, neox: bool
) -> None:
    rotated = RotaryEmbedding.forward_static(
        positions, query, key, head_size, table.shape[-1], table, neox
    )
    for original, result in zip((query, key), rotated, strict=True):
        if original is not None:
            original.copy_(result)


def silu_and_mul(out: Tensor, gate_and_up: Tensor) -> None:
    gate, up = gate_and_up.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


def topk_softmax(
    weights: Tensor,  # [tokens, k], written
    experts: Tensor,  # [tokens, k], written
    source_rows: Tensor,
    logits: Tensor,  # [tokens, experts]
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    _refuse_if_given(routing_bias=e_score_correction_bias)
    best = logits.float().softmax(dim=-1).topk(weights.shape[1])
    weights.copy_(best.values)
    if renormalize:
        weights /= weights.sum(dim=-1, keepdim=True)
    experts.copy_(best.indices)
    if is_padding is not None:
        experts[is_padding] = -1


def moe_align_block_size(
    routes: Tensor,  # [tokens, k] of experts; -1 goes nowhere
    num_experts: int,
    block_size: int,
    sorted_routes: Tensor,  # written: indices of routes, by expert, in padded blocks
    block_experts: Tensor,  # written
    padded_length: Tensor,  # written
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    _refuse_if_given(scattered_routes=scatter_idx)
    routes = _local(routes, expert_map)
    blocks = [
        (expert, block)
        for expert in routes[routes >= 0].unique().tolist()
        for block in torch.where(routes.flatten() == expert)[0].split(block_size)
    ]
    sorted_routes.fill_(routes.numel())
    block_experts.fill_(-1)
    for index, (expert, block) in enumerate(blocks):
        sorted_routes[index * block_size :][: len(block)] = block
        block_experts[index] = expert
    padded_length.fill_(len(blocks) * block_size)


def moe_sum(
    outputs: Tensor,  # [tokens, k, hidden]
    out: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> None:
    if topk_ids is not None:
        outputs = outputs.masked_fill(_local(topk_ids, expert_map).unsqueeze(-1) < 0, 0)
    torch.sum(outputs, dim=1, out=out)


def _local(routes: Tensor, expert_map: Tensor | None) -> Tensor:
    """With expert parallelism, a route to another rank's expert goes nowhere."""
    return routes if expert_map is None else torch.where(routes < 0, -1, expert_map[routes])


def _refuse_if_given(**features: Any) -> None:
    for name, value in features.items():
        if value is not None:
            raise GraftError(f"The emulator has no {name.replace('_', ' ')}. Use a GPU.")
