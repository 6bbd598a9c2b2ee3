"""Torch stands in for vLLM's KDA prefill kernels. Its decode kernels run as they are."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graft.emulator import recurrence


@functools.cache
def install_for_glm() -> None:
    from vllm.models.glm5next.common import kda
    from vllm.models.glm5next.nvidia.ops.third_party.kda import fused_recurrent

    recurrence.stand_in_for(kda, decode=fused_recurrent)
    kda.chunk_kda_with_fused_gate = _prefill


@functools.cache
def install_for_kimi() -> None:
    from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn
    from vllm.models.kimi_k3.nvidia import kda
    from vllm.models.kimi_k3.nvidia.ops.third_party import kda as kernels

    recurrence.stand_in_for(kda, kimi_gdn_linear_attn, decode=kernels.fused_recurrent)
    kernels.chunk_kda_with_fused_gate = lambda *, raw_beta, **others: _prefill(
        beta=raw_beta.sigmoid(), **others
    )


def _prefill(
    *,
    q: Tensor,  # [1, tokens, heads, size]
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    beta: Tensor,  # [1, tokens, heads]
    A_log: Tensor,
    g_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,  # [requests, heads, value size, key size]
    cu_seqlens: Tensor,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    out: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    queries, keys = (each[0] / (each[0].square().sum(2, True) + 1e-6).sqrt() for each in (q, k))
    rates, times = A_log.view(-1, 1).exp(), raw_g[0] + g_bias.view(raw_g.shape[2:])
    log_decays = -rates * functional.softplus(times)
    if lower_bound is not None:
        log_decays = lower_bound * (rates * times).sigmoid()
    out, states = torch.empty_like(v) if out is None else out, initial_state.clone()
    for request, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = states[request]
        for token in range(start, end):
            state *= log_decays[token, :, None].exp()
            error = v[0, token, :, :, None] - state @ keys[token, :, :, None]
            state += beta[0, token, :, None, None] * error * keys[token, :, None]
            out[0, token] = (state @ queries[token, :, :, None]).squeeze(2) * k.shape[3] ** -0.5
            if checkpoint_offsets is not None and token + 1 - start == checkpoint_offsets[request]:
                assert checkpoint_state is not None
                checkpoint_state[request] = state
    return out, states
