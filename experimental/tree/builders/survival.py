"""A node's survival is the chance that its whole path is accepted. Truncation cuts by it.

vLLM's acceptance estimator predicts only the drafter's chain of first choices. Its predictions are
extended to the other nodes here, and a tree's outcome becomes a chain's for it to learn from.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..candidates.choices import Choices
from ..rounding import next_power_of_2
from ..trees import Trees


class Odds(NamedTuple):
    """Each node has its own predictions, so both fields are [max_num_reqs, size]."""

    survival: Tensor  # the chance that a node's whole path is accepted
    is_first: Tensor  # the node holds the drafter's first choice at its depth

    @classmethod
    def like(cls, trees: Trees) -> "Odds":
        return cls(*(torch.zeros_like(trees.parents, dtype=t) for t in (torch.float32, torch.bool)))


@triton.jit
def _survival_kernel(
    survival_ptr: tl.tensor,
    is_first_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    choice_tokens_ptr: tl.tensor,
    choice_scores_ptr: tl.tensor,
    choices_stride: tl.tensor,
    predictions_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(idx_mapping_ptr + request)
    node = tl.arange(0, BLOCK)
    is_draft = (node > 0) & (node < SIZE)
    token = tl.load(drafts_ptr + request * (SIZE - 1) + node - 1, is_draft, -1)
    parent = tl.load(parents_ptr + slot * SIZE + node, is_draft, 0)
    step = tl.zeros([BLOCK], tl.int32)  # depth - 1
    above = parent
    while tl.max(above, 0) > 0:
        step += (above > 0).to(tl.int32)
        above = tl.gather(parent, above, 0)

    is_drafted = step < DEPTH  # a tuned path may go on without the drafter
    step = tl.minimum(step, DEPTH - 1)
    choices = request * choices_stride + step * CHOICES
    drafted = tl.zeros([BLOCK], tl.float32)  # the drafter's probability of the node's token
    for first in range(0, CHOICES, BLOCK_CHOICES):
        rank = first + tl.arange(0, BLOCK_CHOICES)[None, :]
        is_own = tl.load(choice_tokens_ptr + choices[:, None] + rank, rank < CHOICES, -2)
        is_own = is_own == token[:, None]
        scores = tl.load(choice_scores_ptr + choices[:, None] + rank, is_own, float("-inf"))
        drafted += tl.sum(tl.exp(scores), 1)

    # The runners-up share the chance that the first choice is wrong, as the drafter would.
    is_first = is_drafted & (tl.load(choice_tokens_ptr + choices) == token)
    predicted = tl.load(predictions_ptr + slot * DEPTH + step)
    others = tl.maximum(1 - tl.exp(tl.load(choice_scores_ptr + choices)), 1e-6)
    chance = tl.where(is_first, predicted, (1 - predicted) * tl.minimum(drafted / others, 1.0))
    chance = tl.where(node == 0, 1.0, tl.where(chance == chance, chance, 0.0))

    # From the root down, so that rounding never leaves a child above its parent.
    survival = chance
    for _ in range(tl.max(step, 0)):
        survival = chance * tl.gather(survival, parent, 0)
    tl.store(survival_ptr + slot * SIZE + node, survival, node < SIZE)
    tl.store(is_first_ptr + slot * SIZE + node, is_first, node < SIZE)


def predict_survival(
    drafts: Tensor,  # [requests, N], from a builder
    choices: Choices,
    predictions: Tensor,  # [max_num_reqs, depth]: the chance that the first choice is accepted
    idx_mapping: Tensor,  # [requests]
    trees: Trees,
    odds: Odds,  # written
) -> None:
    _, depth, count = choices.tokens.shape
    _survival_kernel[(len(idx_mapping),)](
        *odds,
        drafts,
        *choices,
        choices.tokens.stride(0),
        predictions,
        idx_mapping,
        trees.parents,
        SIZE=trees.size,
        DEPTH=depth,
        CHOICES=count,
        BLOCK=max(32, next_power_of_2(trees.size)),
        BLOCK_CHOICES=min(32, next_power_of_2(count)),
    )


def grade_chain(
    idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor, trees: Trees, odds: Odds
) -> tuple[Tensor, Tensor]:
    """`num_sampled` and `num_rejected` are recounted as if only first choices had been verified."""
    is_first, paths = odds.is_first[idx_mapping], trees.paths[idx_mapping].long()
    depths = torch.arange(1, trees.max_depth + 1, device=idx_mapping.device)
    on_chain = is_first.gather(1, paths[:, 1:]) & (depths < num_sampled[:, None])
    accepted = on_chain.cumprod(1).sum(1, keepdim=True)
    # Where the tree held no next first choice, nothing was rejected.
    is_next = is_first & (trees.parents[idx_mapping] == paths.gather(1, accepted))
    rejected = (is_next & (trees.tokens[idx_mapping] >= 0)).any(1) & (num_rejected > 0)
    return (accepted[:, 0] + 1).int(), rejected.int()
