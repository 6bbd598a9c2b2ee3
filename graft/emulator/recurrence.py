"""Torch stands in for vLLM's recurrent prefill kernels, which the interpreter cannot run.

vLLM's decode kernels and the trees' kernels run as they are.
"""

import functools
from itertools import pairwise
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext


class _AsOnGpu(Tensor):
    is_cuda = True


@functools.cache
def install() -> None:
    context = MambaSpecDecodeGPUContext
    find_blocks = context.compute_aligned_state_indices  # which asserts a GPU, and needs none
    context.compute_aligned_state_indices = lambda self, lengths, *others: find_blocks(
        self, lengths.as_subclass(_AsOnGpu), *others
    )
    vars(_scatter)["register_warmup"] = lambda **shapes: None
    stand_in_for(delta_net, mamba_mixer2, short_conv, decode=fused_recurrent)
    delta_net.fla_chunk_gated_delta_rule = _delta_rule
    mamba_mixer2.mamba_chunk_scan_combined_varlen = _selective_scan


def stand_in_for(*modules: Any, decode: Any) -> None:
    """Each module of a recurrent layer has imported some of these kernels."""
    # The decode kernel's module may have taken Triton's functions before the interpreter's.
    decode.exp, decode.log = tl.exp, tl.log
    for module in modules:
        vars(module).update(
            causal_conv1d_fn=_convolve, gather_initial_states=_gather, scatter_states=_scatter
        )


def _convolve(
    inputs: Tensor,  # [channels, tokens]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None,
    *,
    activation: str | None,
    conv_states: Tensor,  # [blocks, channels, at least width - 1]
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    metadata: Any,
) -> Tensor:
    out, kept = torch.zeros_like(inputs), weight.shape[1] - 1
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        window = conv_states[cache_indices[request], :, :kept]
        stream = torch.cat([window.where(has_initial_state[request], 0), inputs[:, start:end]], 1)
        out[:, start:end] = functional.conv1d(stream, weight[:, None], bias, groups=len(weight))
        window.copy_(stream[:, -kept:])
    return functional.silu(out) if activation else out


def _gather(states: Tensor, blocks: Tensor, has_state: Tensor) -> Tensor:
    return states[blocks].where(has_state[:, None, None, None], 0)


def _scatter(states: Tensor, new: Tensor, blocks: Tensor) -> None:
    states[blocks] = new


def _delta_rule(
    *,
    q: Tensor,  # [1, tokens, key heads, key size], of unit length
    k: Tensor,
    v: Tensor,  # [1, tokens, heads, value size]
    g: Tensor,  # [1, tokens, heads]
    beta: Tensor,
    initial_state: Tensor,  # [requests, heads, value size, key size]
    cu_seqlens: Tensor,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    queries, keys = (each[0].repeat_interleave(v.shape[2] // k.shape[2], 1) for each in (q, k))
    out, states = torch.empty_like(v), initial_state.clone()
    for state, span in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for token in range(*span):
            state *= g[0, token, :, None, None].exp()
            error = v[0, token, :, :, None] - state @ keys[token, :, :, None]
            state += beta[0, token, :, None, None] * error * keys[token, :, None]
            out[0, token] = (state @ queries[token, :, :, None]).squeeze(2)
    return out * k.shape[3] ** -0.5, states


def _selective_scan(
    values: Tensor,  # [tokens, heads, value size]
    times: Tensor,  # [tokens, heads]
    rates: Tensor,  # [heads]
    keys: Tensor,  # [tokens, groups, key size]
    queries: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    seq_idx: Tensor,  # [chunks]: each one's request
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    final_state_indices: Tensor | None,
    **unused: Any,
) -> Tensor:
    """The state after each chunk is returned."""
    heads, steps = len(rates), functional.softplus(times + dt_bias)[:, :, None, None]
    queries, keys = (each.repeat_interleave(heads // keys.shape[1], 1) for each in (queries, keys))
    states = values.new_zeros(len(last_chunk_indices), *values.shape[1:], keys.shape[2])
    if initial_states is not None:
        states += initial_states
    after_chunks = []
    for request, span in zip(seq_idx, pairwise(cu_chunk_seqlens.tolist()), strict=True):
        state = states[request]
        for token in range(*span):
            state *= (rates[:, None, None] * steps[token]).exp()
            state += steps[token] * values[token, :, :, None] * keys[token, :, None]
            out[token] = (state @ queries[token, :, :, None]).squeeze(2)
        after_chunks.append(state.clone())
    out += D[:, None] * values
    if final_states_out is not None:
        final_states_out[final_state_indices] = states
    return torch.stack(after_chunks)
