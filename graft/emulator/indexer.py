"""Torch stands in for the kernels of sparse attention's indexer."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers import sparse_attn_indexer as indexer
from vllm.models import deepseek_v32
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP


@functools.cache
def install() -> None:
    # vLLM has another version of these models for all that is not an NVIDIA GPU.
    deepseek_v32.DeepseekV32ForCausalLM = deepseek_v32.GlmMoeDsaForCausalLM = DeepseekV32ForCausalLM
    deepseek_v32.DeepseekV32MTP = DeepseekV32MTP
    torch.cuda.is_current_stream_capturing = lambda: False
    stand_in_for(indexer)
    for operator in (cp_gather_indexer_k_quant_cache, top_k_per_row_prefill, top_k_per_row_decode):
        setattr(_custom_ops, operator.__name__, operator)


def stand_in_for(module: Any) -> None:
    """An indexer's module has imported DeepGEMM's kernels for the scores."""
    module.ops = _custom_ops
    vars(module).update(fp8_fp4_mqa_logits=_prefill_scores, fp8_fp4_paged_mqa_logits=_decode_scores)


def _read(cache: Tensor, blocks: Tensor, length: int) -> list[Tensor]:
    """A request's keys and their scales are gathered from its blocks."""
    positions, tokens = torch.arange(length), cache.shape[1]
    keys, scales = cache.flatten(1).tensor_split([-4 * tokens], 1)
    regions = (
        keys.view(torch.float8_e4m3fn).unflatten(1, (tokens, -1)),
        scales.view(torch.float32),
    )
    return [each[blocks[positions // tokens], positions % tokens] for each in regions]


def cp_gather_indexer_k_quant_cache(
    cache: Tensor, keys: Tensor, scales: Tensor, block_table: Tensor, starts: Tensor
) -> None:
    for blocks, (start, end) in zip(block_table, pairwise(starts.tolist()), strict=True):
        keys[start:end], scales.view(torch.float32)[start:end, 0] = _read(
            cache, blocks, end - start
        )


def _scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """A token's score does not depend on its place, down to the last bit."""
    by_head = (query.double() @ keys.double().T).relu()
    return (by_head * weights[:, None]).sum(0).float() * scales


def _prefill_scores(
    queries: tuple[Tensor, None],  # [rows, heads, size]
    cached: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    columns: int,
    **unused: Any,
) -> Tensor:
    scores = torch.full((len(weights), columns), torch.nan)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        own = (each[start:end] for each in cached)
        scores[row, : end - start] = _scores(queries[0][row], weights[row], *own)
    return scores


def _decode_scores(
    queries: tuple[Tensor, None],  # [requests, rows of each, heads, size]
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,  # [requests, rows of each]
    block_table: Tensor,
    schedule: Tensor,
    *,
    max_model_len: int,
    **unused: Any,
) -> Tensor:
    scores, rows = torch.full((len(weights), max_model_len), torch.nan), queries[0].flatten(0, 1)
    for row, length in enumerate(lengths.flatten().tolist()):
        cached = _read(cache, block_table[row // lengths.shape[1]], length)
        scores[row, :length] = _scores(rows[row], weights[row], *cached)
    return scores


def top_k_per_row_prefill(
    scores: Tensor, starts: Tensor, ends: Tensor, out: Tensor, *unused: Any
) -> None:
    out.fill_(-1)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        best = scores[row, start:end].argsort(descending=True, stable=True)[: out.shape[1]]
        out[row, : len(best)] = best


def top_k_per_row_decode(
    scores: Tensor, rows_each: int, lengths: Tensor, out: Tensor, *unused: Any
) -> None:
    ends = lengths.flatten()
    top_k_per_row_prefill(scores, torch.zeros_like(ends), ends, out)
