"""Repetition, frequency and presence penalties take each node's own path as its history.

Mirrors vllm.v1.worker.gpu.sample.penalties._penalties_kernel
Mirrors vllm.v1.worker.gpu.sample.penalties._bincount_kernel
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv, next_power_of_2
from ..trees import Trees


class Penalties(NamedTuple):
    """vLLM keeps this state by request slot. Its history runs up to and including the root."""

    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    in_prompt: Tensor  # [max_num_reqs, words]: one bit for each token
    generated: Tensor  # [max_num_reqs, vocabulary]: counts


@triton.jit(
    do_not_specialize=["rows"],
    do_not_specialize_on_alignment=["expanded_idx_mapping_ptr", "nodes_ptr"],
)
def _penalties_kernel(
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    expanded_idx_mapping_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    repetition_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    presence_ptr: tl.tensor,
    in_prompt_ptr: tl.tensor,
    generated_ptr: tl.tensor,
    in_prompt_stride: tl.tensor,
    generated_stride: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    SIZE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    token = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    slot = tl.load(expanded_idx_mapping_ptr + row, row < rows, 0).to(tl.int64)
    repetition = tl.load(repetition_ptr + slot)
    frequency, presence = tl.load(frequency_ptr + slot), tl.load(presence_ptr + slot)
    is_penalised = (row < rows) & ((repetition != 1) | (frequency != 0) | (presence != 0))
    mask = is_penalised & (token < VOCABULARY)

    count = tl.load(generated_ptr + slot * generated_stride + token, mask, 0)
    node = tl.load(nodes_ptr + row, is_penalised, 0).to(tl.int32)
    while tl.max(node) > 0:
        count += (token == tl.load(tokens_ptr + slot * SIZE + node, node > 0, -1)).to(tl.int32)
        node = tl.load(parents_ptr + slot * SIZE + node)

    word = tl.load(in_prompt_ptr + slot * in_prompt_stride + token // 32, mask, 0)
    is_repeat = (count > 0) | (((word >> (token % 32)) & 1) != 0)
    logits = tl.load(logits_ptr + row * logits_stride + token, mask, 0.0)
    logits *= tl.where(is_repeat, tl.where(logits > 0, 1 / repetition, repetition), 1.0)
    logits = logits - frequency * count - tl.where(count > 0, presence, 0.0)
    tl.store(logits_ptr + row * logits_stride + token, logits, mask)


def apply_penalties(
    logits: Tensor,  # [rows, vocabulary] of float32, changed in place
    expanded_idx_mapping: Tensor,  # [rows]
    nodes: Tensor,  # [rows]: each row's number in its tree
    penalties: Penalties,
    trees: Trees,  # after `place`
) -> None:
    rows, vocabulary = logits.shape
    tile_rows, block = (1, 2048) if logits.is_cuda else (32, 16384)
    block = min(block, next_power_of_2(vocabulary))
    _penalties_kernel[(cdiv(rows, tile_rows), cdiv(vocabulary, block))](
        logits,
        logits.stride(0),
        rows,
        expanded_idx_mapping,
        nodes,
        *penalties,
        penalties.in_prompt.stride(0),
        penalties.generated.stride(0),
        trees.parents,
        trees.tokens,
        SIZE=trees.size,
        VOCABULARY=vocabulary,
        ROWS=tile_rows,
        BLOCK=block,
    )
