"""The drafter's tokens are ranked under the sampling noise that the target will use.

Ranking with that noise favours the token that the target will in fact sample. For speed, the
vocabulary is cut into groups. The best C tokens all lie in the C groups with the best maxima, so
one pass finds the maxima, and a second reads only those groups.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..noise import Noise, gumbel_noise
from ..rounding import cdiv, next_power_of_2
from .choices import Choices
from .smallest import smallest

MAX_CHOICES = 32
_GROUP = 128


@triton.jit
def add_noise(
    logits: tl.tensor,  # [rows, tokens], in float32
    token: tl.tensor,
    temperature: tl.tensor,  # these three: [rows, 1], or scalars
    seed: tl.tensor,
    position: tl.tensor,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> tl.tensor:
    """The target takes the best of logit / T + noise, which ranks as logit + T * noise does."""
    noise = gumbel_noise(token, seed, position, NOISED_ARGMAX, USE_FP64)
    return logits + temperature * noise.to(tl.float32)


@triton.jit
def _noised(
    logits: tl.tensor,  # [rows, tokens]
    token: tl.tensor,
    row: tl.tensor,  # [rows, 1]
    draws: tl.tuple,  # pointers: idx_mapping and positions by row, temperatures and seeds by slot
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> tl.tensor:
    logits = tl.where(logits == logits, tl.maximum(logits.to(tl.float32), -1e30), -1e30)
    slot = tl.load(draws[0] + row)
    temperature = tl.load(draws[2] + slot, slot >= 0, 0.0)
    if tl.max(temperature) > 0:
        seed, position = tl.load(draws[3] + slot, slot >= 0, 0), tl.load(draws[1] + row)
        logits = add_noise(logits, token, temperature, seed, position, NOISED_ARGMAX, USE_FP64)
    return logits


@triton.jit(do_not_specialize=["rows"])
def _groups_kernel(
    groups_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    draws: tl.tuple,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    VOCABULARY: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)[:, None]
    token = (tl.program_id(1) * BLOCK * GROUP + tl.arange(0, BLOCK * GROUP))[None, :]
    logits = tl.load(logits_ptr + row * logits_stride + token, token < VOCABULARY, float("-inf"))
    logits = tl.reshape(
        _noised(logits, token, row, draws, NOISED_ARGMAX, USE_FP64), [ROWS, BLOCK, GROUP]
    )
    maxima = tl.max(logits, 2)
    group = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    totals = tl.sum(tl.exp(logits - maxima[:, :, None]), 2)
    tl.store(groups_ptr + 2 * row * GROUPS + group, maxima, group < GROUPS)
    tl.store(groups_ptr + (2 * row + 1) * GROUPS + group, totals, group < GROUPS)


@triton.jit(do_not_specialize=["rows"])
def _shortlist_kernel(
    tokens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    draws: tl.tuple,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    VOCABULARY: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    CHOICES: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)[:, None]
    group = tl.arange(0, PADDED_GROUPS)[None, :]
    maxima = tl.load(groups_ptr + 2 * row * GROUPS + group, group < GROUPS, float("-inf"))
    totals = tl.load(groups_ptr + (2 * row + 1) * GROUPS + group, group < GROUPS, 0.0)
    maximum = tl.max(maxima, 1)[:, None]
    log_total = tl.log(tl.sum(totals * tl.exp(maxima - maximum), 1))[:, None]
    picked, _ = smallest(maximum - maxima, group < GROUPS, PICKS)

    token = picked[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    exists = (tl.arange(0, PICKS) < GROUPS)[None, :, None] & (token < VOCABULARY)
    token = tl.reshape(token, [ROWS, PICKS * GROUP])
    exists = tl.reshape(exists, [ROWS, PICKS * GROUP])
    logits = tl.load(logits_ptr + row * logits_stride + token, exists, float("-inf"))
    logits = _noised(logits, token, row, draws, NOISED_ARGMAX, USE_FP64)
    column, gap = smallest(tl.maximum(maximum - logits, 0.0), exists, PICKS)

    rank = tl.arange(0, PICKS)[None, :]
    token = tl.gather(picked, column // GROUP, 1) * GROUP + column % GROUP
    tl.store(tokens_ptr + row * CHOICES + rank, token, rank < CHOICES)
    tl.store(scores_ptr + row * CHOICES + rank, -gap - log_total, rank < CHOICES)


@triton.jit(do_not_specialize=["rows"])
def _add_noise_kernel(
    noise_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows: tl.tensor,
    draws: tl.tuple,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    token = tl.load(tokens_ptr + row * WIDTH + column, column < WIDTH, 0)
    noise = _noised(tl.zeros([ROWS, BLOCK], tl.float32), token, row, draws, NOISED_ARGMAX, USE_FP64)
    tl.store(noise_ptr + row * WIDTH + column, noise, column < WIDTH)


def _draws(idx_mapping: Tensor, positions: Tensor, noise: Noise) -> tuple[Any, ...]:
    return (idx_mapping, positions, noise.temperatures, noise.seeds), noise.argmax, noise.use_fp64


def noise_of(tokens: Tensor, idx_mapping: Tensor, positions: Tensor, noise: Noise) -> Tensor:
    """`shortlist` would add this noise, [rows, width], to these tokens' logits."""
    (rows, width), result = tokens.shape, torch.empty_like(tokens, dtype=torch.float32)
    block = min(next_power_of_2(width), 256 if tokens.is_cuda else 16384)
    _add_noise_kernel[(cdiv(rows, 4), cdiv(width, block))](
        result,
        tokens.contiguous(),
        rows,
        *_draws(idx_mapping, positions, noise),
        WIDTH=width,
        ROWS=4,
        BLOCK=block,
    )
    return result


def shortlist(
    logits: Tensor,  # [rows, vocabulary]
    count: int,  # at most the vocabulary
    idx_mapping: Tensor,  # [rows]; -1 for padding
    positions: Tensor,  # [rows]: of the token before the one drafted
    noise: Noise,
) -> Choices:
    """Each row's best `count` tokens are scored by the log-softmax of the noised logits."""
    assert logits.stride(1) == 1
    rows, vocabulary = logits.shape
    if count > MAX_CHOICES:  # only a very wide star asks for that
        every = torch.arange(vocabulary, device=logits.device).repeat(rows, 1)
        best = (logits + noise_of(every, idx_mapping, positions, noise)).log_softmax(-1).topk(count)
        return Choices(best.indices, best.values)

    groups, picks = cdiv(vocabulary, _GROUP), max(2, next_power_of_2(count))
    padded = next_power_of_2(groups)
    tile_rows, block = (1, 16) if logits.is_cuda else (min(64, next_power_of_2(rows)), 128)
    block, programs = min(block, padded), cdiv(rows, tile_rows)
    shared = (
        logits.new_empty(rows, 2, groups, dtype=torch.float32),  # maxima, and sums of exponentials
        logits,
        logits.stride(0),
        rows,
        *_draws(idx_mapping, positions, noise),
        vocabulary,
        _GROUP,
        groups,
        tile_rows,
    )
    _groups_kernel[(programs, cdiv(groups, block))](*shared, BLOCK=block)
    tokens = logits.new_empty(rows, count, dtype=torch.int64)
    scores = logits.new_empty(rows, count, dtype=torch.float32)
    _shortlist_kernel[(programs,)](
        tokens, scores, *shared, max(padded, picks), CHOICES=count, PICKS=picks, num_warps=8
    )
    return Choices(tokens, scores)
