"""Calibration learns, while serving, how likely the target is to accept each candidate token.

Tuned scores rank nodes by these chances. A node's possible children fill a vector of 32 entries,
called lanes: the drafter's candidates, one lane for "any other token", and the tokens that
lookup.py found in the request's text. With --memory, the tokens that memory.py found take the last
of the drafter's lanes. Their chances are a softmax over weighted features. Each node on an accepted
path is one training example, whether or not the tree held the target's token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..candidates.lookup import ORDERS, Lookup
from ..rounding import cdiv
from ..trees import Trees

LANES = tl.constexpr(32)
OTHER = tl.constexpr(LANES.value - ORDERS.value - 1)
RECALLED = tl.constexpr(OTHER.value - ORDERS.value)  # the first of the memory's lanes
FEATURES = tl.constexpr(10)
MEMORY_FEATURES = tl.constexpr(6)  # which follow the others
# Each kind of node has its own weights: 2 if the request samples, plus 1 if nothing was drafted.
KINDS = tl.constexpr(4)
STRIDE = tl.constexpr(16)

# The starting weights: the drafter's log-probability counts as it is, and each n-gram of the
# request's text that predicts the token adds 1 to its logit.
_PRIOR = (1, 0, 0, 0, 0, 0, 1, 1, 1, 1)
_PRIOR_OF_MEMORY = (0, 0, 1, 1, 1, 1)  # and so does each n-gram of an earlier answer, if any
_PRIOR_OTHER_UNDRAFTED = 2.0
_PRIOR_PRECISION = tl.constexpr(8.0)
_DECAY = tl.constexpr(0.999)  # of past observations, in each step
_DAMPING = tl.constexpr(4.0)  # the features are correlated, and a diagonal step would overshoot


class Evidence(NamedTuple):
    """What the builder knew about each node's children is kept until the outcome is known.

    Each field is [max_num_reqs, size, LANES], except `kinds`, which is [max_num_reqs, size].
    """

    tokens: Tensor  # -1 in an empty lane
    drafted: Tensor  # log-probabilities
    matches: Tensor  # bit o: the lookup of order o gave this token; bit ORDERS + o: the memory
    chances: Tensor
    kinds: Tensor

    @classmethod
    def like(cls, trees: Trees) -> "Evidence":
        size, dtypes = (*trees.parents.shape, LANES.value), (torch.int32, torch.float32) * 2
        lanes = [trees.parents.new_zeros(size, dtype=dtype) for dtype in dtypes]
        return cls._make([*lanes, torch.zeros_like(trees.parents)])


class Calibration(NamedTuple):
    """Each learned weight has a precision: the evidence behind it. Both are [KINDS, STRIDE]."""

    weights: Tensor
    precisions: Tensor

    @classmethod
    def prior(cls, device: torch.device, has_successors: bool = False) -> "Calibration":
        weights = torch.zeros(KINDS.value, STRIDE.value)
        weights[:] = torch.tensor(_PRIOR + _PRIOR_OF_MEMORY)
        if not has_successors:  # whose chances count as a drafter's do
            weights[1::2, 2] = _PRIOR_OTHER_UNDRAFTED
        return cls(weights.to(device), torch.zeros_like(weights, device=device))


@triton.jit
def _features(drafted: tl.tensor, matches: tl.tensor, depth: tl.tensor) -> tl.tuple:
    deep = tl.log(depth.to(tl.float32))
    is_other = (tl.arange(0, LANES) == OTHER).to(tl.float32)[None, :]
    is_match = (matches > 0).to(tl.float32)
    return (
        drafted,
        drafted * deep,
        is_other,
        is_other * deep,
        is_match * deep,
        is_match * drafted,
        (matches & 1).to(tl.float32),
        (matches >> 1 & 1).to(tl.float32),
        (matches >> 2 & 1).to(tl.float32),
        (matches >> 3).to(tl.float32),
    )


@triton.jit
def features_of(
    drafted: tl.tensor, matches: tl.tensor, depth: tl.tensor, HAS_MEMORY: tl.constexpr = False
) -> tl.tuple:
    """Each feature of the possible children is [nodes, LANES]. `depth` is the children's.

    The memory's matches get the same features as the text's, with weights of their own.
    """
    if HAS_MEMORY:
        text = _features(drafted, matches & (2**ORDERS - 1), depth)
        return text + _features(drafted, matches >> ORDERS, depth)[FEATURES - MEMORY_FEATURES :]
    else:
        return _features(drafted, matches, depth)


@triton.jit(do_not_specialize=["requests"], do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _grade_kernel(
    grades_ptr: tl.tensor,
    evidence: tl.tuple,
    built_at_ptr: tl.tensor,
    text_lengths_ptr: tl.tensor,
    last_sampled_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    num_sampled_ptr: tl.tensor,
    is_chain_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    node_tokens_ptr: tl.tensor,
    requests: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_MEMORY: tl.constexpr,
) -> None:
    """A program sums the log-likelihood's slope and curvature over some (request, depth) rows."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    request, depth = row // PATH, row % PATH
    slot = tl.load(idx_mapping_ptr + request, request < requests, 0)
    length = tl.load(num_sampled_ptr + request, request < requests, 0)
    is_fresh = tl.load(built_at_ptr + slot) == tl.load(text_lengths_ptr + slot) - length
    counts = (depth < length) & is_fresh & (tl.load(is_chain_ptr + slot) == 0)
    node = slot * SIZE + tl.load(paths_ptr + slot * PATH + depth, counts, 0)
    child = tl.load(paths_ptr + slot * PATH + depth + 1, depth + 1 < length, 0)
    accepted = tl.load(node_tokens_ptr + slot * SIZE + child)
    sampled = tl.where(depth + 1 < length, accepted, tl.load(last_sampled_ptr + slot))

    lane = tl.arange(0, LANES)[None, :]
    at = node * LANES + lane
    is_hit = tl.load(evidence[0] + at) == sampled
    is_hit |= (lane == OTHER) & (tl.max(is_hit.to(tl.int32), 1) == 0)[:, None]
    drafted, matches = tl.load(evidence[1] + at), tl.load(evidence[2] + at)
    features = features_of(drafted, matches, depth + 1, HAS_MEMORY)
    chances = tl.load(evidence[3] + at)

    column = tl.arange(0, STRIDE)[None, :]
    slopes, curvatures = tl.zeros([ROWS, STRIDE], tl.float32), tl.zeros([ROWS, STRIDE], tl.float32)
    for index in tl.static_range(len(features)):
        surplus = features[index] - tl.sum(chances * features[index], 1)[:, None]
        slope, curvature = tl.where(is_hit, surplus, 0.0), chances * surplus * surplus
        slopes = tl.where(column == index, tl.sum(slope, 1)[:, None], slopes)
        curvatures = tl.where(column == index, tl.sum(curvature, 1)[:, None], curvatures)

    kind = tl.arange(0, KINDS)[None, :]
    is_own = (counts & (tl.load(evidence[4] + node) == kind))[:, :, None]
    grades_ptr += tl.program_id(0) * 2 * KINDS * STRIDE + tl.trans(kind) * STRIDE + column
    tl.store(grades_ptr, tl.sum(tl.where(is_own, slopes[:, None, :], 0.0), 0))
    tl.store(grades_ptr + KINDS * STRIDE, tl.sum(tl.where(is_own, curvatures[:, None, :], 0.0), 0))


@triton.jit(do_not_specialize=["parts"])
def _update_kernel(
    weights_ptr: tl.tensor, precisions_ptr: tl.tensor, grades_ptr: tl.tensor, parts: tl.tensor
) -> None:
    """Each weight takes a Newton step. One program does it, so all ranks sum in the same order."""
    WIDTH: tl.constexpr = KINDS * STRIDE
    column = tl.arange(0, WIDTH)
    slope, curvature = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for first in range(0, parts, 64):
        part = (first + tl.arange(0, 64))[:, None]
        at = grades_ptr + part * 2 * WIDTH + column[None, :]
        slope += tl.sum(tl.load(at, part < parts, 0.0), 0)
        curvature += tl.sum(tl.load(at + WIDTH, part < parts, 0.0), 0)
    precision = tl.load(precisions_ptr + column) * _DECAY + curvature
    step = slope / (_PRIOR_PRECISION + precision + _DAMPING * curvature)
    weights = tl.load(weights_ptr + column) + tl.clamp(step, -1.0, 1.0)
    tl.debug_barrier()
    tl.store(precisions_ptr + column, precision)
    tl.store(weights_ptr + column, tl.clamp(weights, -16.0, 16.0))


def learn(
    calibration: Calibration,
    evidence: Evidence,
    lookup: Lookup,  # before `remember`, so that its lengths show whether the evidence is stale
    text_lengths: Tensor,  # [max_num_reqs], with this step's tokens
    last_sampled: Tensor,  # [max_num_reqs]
    idx_mapping: Tensor,  # [requests]
    num_sampled: Tensor,  # [requests]
    trees: Trees,  # after `walk`
    has_memory: bool = False,
) -> None:
    """The weights learn from what the target sampled along this step's accepted paths."""
    path, tile_rows = trees.max_depth + 1, 16 if idx_mapping.is_cuda else 512
    parts = cdiv(len(idx_mapping) * path, tile_rows)
    grades = calibration.weights.new_empty(parts, 2, KINDS.value, STRIDE.value)
    _grade_kernel[(parts,)](
        grades,
        tuple(evidence),
        lookup.lengths,
        text_lengths,
        last_sampled,
        idx_mapping,
        num_sampled,
        trees.is_chain,
        trees.paths,
        trees.tokens,
        len(idx_mapping),
        SIZE=trees.size,
        PATH=path,
        ROWS=tile_rows,
        HAS_MEMORY=has_memory,
        num_warps=8,
    )
    _update_kernel[(1,)](*calibration, grades, parts)
