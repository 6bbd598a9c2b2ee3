"""Samples under top-k and top-p along the accepted path alone, from each row's best few tokens.

vLLM's kernel for these filters takes half a millisecond over a row, and a tree has many rows that
the walk never reaches. The best few tokens nearly always settle what vLLM would sample. They do not
where the filter keeps more tokens than that, or where the winner lies at the filter's edge. Such a
node and its descendants are left to vLLM's kernel, so the token is always the one that it gives.

Mirrors vllm.v1.sample.ops.topk_topp_triton._cut_window
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..build.shortlist import MAX_CHOICES, shortlist
from ..noise import Noise, gumbel_noise
from ..trees import Trees

UNSETTLED = tl.constexpr(-1)
# Shares within which two chances count as tied, and a sum as on the edge. Both cover rounding, in
# the shortlist and in vLLM's search for the edge.
_TIE, _LEAST_TIE, _EDGE = tl.constexpr(2e-3), tl.constexpr(1e-5), tl.constexpr(2e-4)
_HOPELESS = tl.constexpr(55.0)  # nats below the best logit, which no noise makes up for
_FIRST_LOGITS = tl.constexpr(8192)


class Filters(NamedTuple):
    top_k: Tensor  # the vocabulary's size for none
    top_p: Tensor  # 1 for none


@triton.jit
def _settle(
    token: tl.tensor,  # these three: [COUNT], best first
    logit: tl.tensor,
    noised: tl.tensor,
    whole: tl.tensor,  # the chance of all tokens, over the best one's
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The token that wins among all that the filters might keep, if they keep it for sure."""
    rank = tl.arange(0, COUNT)
    gap = tl.max(logit, 0) - logit
    weight = tl.where(gap < _HOPELESS, tl.exp(-gap), 0.0)
    last = tl.min(weight, 0)  # no token that is not listed has more, but for rounding
    lead, is_other = weight[None, :] - weight[:, None], rank[None, :] != rank[:, None]

    # Bounds on the weight that top-k keeps, of which top-p takes its share.
    place = tl.sum(((lead > 0) | ((lead == 0) & (rank[None, :] < rank[:, None]))).to(tl.int32), 1)
    least = tl.sum(tl.where(place < top_k, weight, 0.0), 0)
    most = tl.minimum(least + tl.maximum(top_k - COUNT, 0) * last, tl.maximum(whole, least))
    least = tl.where(top_k < VOCABULARY, least, whole)

    margin = _TIE * weight[:, None]
    might = (weight > 0) & (tl.sum((lead > margin).to(tl.int32), 1) < top_k)
    will = tl.sum((is_other & (lead >= -margin)).to(tl.int32), 1) < top_k
    margin, share = margin + _LEAST_TIE, tl.where(top_p < 1, top_p, 2.0)
    ahead = tl.sum(tl.where(lead > margin, weight[None, :], 0.0), 1)
    might &= ahead < share * most * (1 + _EDGE)
    ahead = tl.sum(tl.where(is_other & (lead >= -margin), weight[None, :], 0.0), 1)
    will &= ahead < share * least * (1 - _EDGE)
    # vLLM's top-p may drop the last token that a grammar or top-k leaves, whatever its chance.
    is_left = (weight > 0) & (place < top_k)
    behind = tl.sum((is_left[None, :] & (lead < -margin)).to(tl.int32), 1)
    will &= behind >= tl.where((top_p < 1) & (tl.sum(is_left.to(tl.int32), 0) > 1), 1, 0)

    best = tl.max(tl.where(might, noised, float("-inf")), 0)
    wins = might & (noised == best)
    is_settled = (tl.sum(wins.to(tl.int32), 0) == 1) & (tl.max((wins & will).to(tl.int32), 0) == 1)
    # A token that is not listed might be kept if the last that is listed might be.
    is_settled &= tl.max((might & (weight <= last * (1 + _TIE))).to(tl.int32), 0) == 0
    # Where all that top-k keeps are tied, vLLM's search for top-p's edge has no range.
    is_settled &= (top_p >= 1) | (tl.sum((weight > 1 - _TIE).to(tl.int32), 0) < top_k)
    return tl.where(is_settled, tl.max(tl.where(wins, token, -1), 0), UNSETTLED)


@triton.jit
def _is_in_range(row_ptr: tl.tensor, best: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Whether vLLM can apply top-p where top-k has cut nothing.

    It then takes its exponentials from a guess at the best logit: 10 deviations over the mean of
    the first ones. If that is far off, the sums leave float32, and it keeps other tokens.
    """
    count = tl.zeros([512], tl.float32)
    total, squares = count, count
    for first in range(0, min(VOCABULARY, _FIRST_LOGITS), 512):
        token = first + tl.arange(0, 512)
        logit = tl.load(row_ptr + token, token < VOCABULARY, float("-inf"))
        count += (logit > float("-inf")).to(tl.float32)
        logit = tl.where(logit > float("-inf"), logit, 0.0)
        total, squares = total + logit, squares + logit * logit
    finite = tl.maximum(tl.sum(count, 0), 1.0)
    mean = tl.sum(total, 0) / finite
    deviation = tl.sqrt(tl.maximum(tl.sum(squares, 0) / finite - mean * mean, 0.0))
    return tl.abs(mean + 10 * deviation - best) < _HOPELESS


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "row_starts_ptr", "slots_ptr"])
def _pick_kernel(
    picks_ptr: tl.tensor,
    left: tl.tuple,
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    best: tl.tuple,
    filters: tl.tuple,
    positions_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LISTED: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    slot = tl.load(slots_ptr + tl.program_id(0))
    start = tl.load(row_starts_ptr + tl.program_id(0)).to(tl.int64)
    node, rank = tl.arange(0, PADDED_SIZE), tl.arange(0, COUNT)
    exists = node < tl.load(row_starts_ptr + tl.program_id(0) + 1) - start
    parents = tl.load(parents_ptr + slot * SIZE + node, exists & (node > 0), -1)
    tokens = tl.load(tokens_ptr + slot * SIZE + node, exists & (node > 0), -1)
    top_k, top_p = tl.load(filters[0] + slot), tl.load(filters[1] + slot)
    seed = tl.load(seeds_ptr + slot)
    is_filtered = (tl.load(temperatures_ptr + slot) != 0) & ((top_k < VOCABULARY) | (top_p < 1))

    picks = tl.zeros([PADDED_SIZE], tl.int32)  # any token will do where the walk never comes
    current = 0
    goes_on = is_filtered
    while goes_on:
        row = start + current
        token = tl.load(best[0] + row * LISTED + rank, rank < LISTED, 0)
        logit = tl.load(logits_ptr + row * logits_stride + token, rank < LISTED, float("-inf"))
        position = tl.load(positions_ptr + row).to(tl.int64)
        noise = gumbel_noise(token[None, :], seed, position, NOISED_ARGMAX, USE_FP64)
        whole = tl.exp(-tl.load(best[1] + row * LISTED))
        noised = logit + tl.reshape(noise, [COUNT])
        pick = _settle(token.to(tl.int32), logit, noised, whole, top_k, top_p, VOCABULARY, COUNT)
        if (top_p < 1) & ((top_k >= COUNT) | (tl.min(logit, 0) == float("-inf"))):
            is_safe = _is_in_range(logits_ptr + row * logits_stride, tl.max(logit, 0), VOCABULARY)
            pick = tl.where(is_safe, pick, UNSETTLED)
        picks = tl.where(node == current, pick, picks)
        child = tl.min(tl.where((parents == current) & (tokens == pick), node, SIZE), 0)
        current = tl.where(pick == UNSETTLED, current, child)
        goes_on = (pick != UNSETTLED) & (child < SIZE)

    words_at = ancestors_ptr + (slot * SIZE + node) * WORDS + current // 32
    words = tl.load(words_at, exists & (current < SIZE), 0)
    is_left = (current == 0) | ((words >> current % 32) & 1 != 0)
    tl.store(picks_ptr + start + node, tl.where(is_left, UNSETTLED, picks), exists)
    tl.store(left[0] + start + node, tl.where(is_left, top_k, VOCABULARY), exists)
    tl.store(left[1] + start + node, tl.where(is_left, top_p, 1.0), exists)


def pick_tokens(
    logits: Tensor,  # [rows, vocabulary] in float32, with all but top-k and top-p applied
    filters: Filters,  # by slot
    positions: Tensor,  # [rows]
    row_starts: Tensor,  # [requests + 1]
    slots: Tensor,  # [requests]
    trees: Trees,  # after `place`
    noise: Noise,
) -> tuple[Tensor, Filters]:
    """Each row's token or UNSETTLED, and by row the filters that are still to be applied."""
    rows, vocabulary = logits.shape
    listed = min(MAX_CHOICES, vocabulary)
    picks = logits.new_empty(rows, dtype=torch.int32)
    left = Filters(torch.empty_like(picks), logits.new_empty(rows))
    _pick_kernel[(len(slots),)](
        picks,
        tuple(left),
        logits,
        logits.stride(0),
        tuple(shortlist(logits, listed)),
        tuple(filters),
        positions,
        row_starts,
        slots,
        noise.temperatures,
        noise.seeds,
        trees.parents,
        trees.tokens,
        trees.ancestors,
        NOISED_ARGMAX=noise.argmax,
        USE_FP64=noise.use_fp64,
        VOCABULARY=vocabulary,
        LISTED=listed,
        COUNT=MAX_CHOICES,
        SIZE=trees.size,
        WORDS=trees.ancestors.shape[2],
        PADDED_SIZE=triton.next_power_of_2(trees.size),
        num_warps=1,
    )
    return picks, left
