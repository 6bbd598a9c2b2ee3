"""A best-first tree holds the N most probable prefixes (DDTree, arXiv 2604.12989)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..batch import TreeBatch
from ..candidates.choices import Candidates, Choices
from ..rounding import next_power_of_2
from ..trees import Trees
from .builder import Builder, GrammarClues


@triton.jit
def _best_first_kernel(
    drafts_ptr: tl.tensor,
    choice_tokens_ptr: tl.tensor,
    choice_scores_ptr: tl.tensor,
    follows_ptr: tl.tensor,
    follows_stride: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    is_chain_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    SIZE: tl.constexpr,
    LISTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(idx_mapping_ptr + request)
    max_children = tl.where(tl.load(is_chain_ptr + slot) != 0, 1, CHOICES)
    choice_tokens_ptr += request * LISTS * CHOICES
    choice_scores_ptr += request * LISTS * CHOICES

    # The tree grows one node at a time. Each node offers its best child that is not in the tree
    # yet, and the most probable offer is added. A candidate's index is list * CHOICES + rank, and
    # the index `spent` means that a node has nothing left to offer.
    spent = LISTS * CHOICES
    node = tl.arange(0, BLOCK)
    offer = tl.where(node == 0, 0, spent)
    score = tl.zeros([BLOCK], tl.float32)
    choice = tl.zeros([BLOCK], tl.int32) + spent
    parent = tl.zeros([BLOCK], tl.int32)
    for new in range(1, SIZE):
        bid = score + tl.load(choice_scores_ptr + offer, offer < spent, float("-inf"))
        bid = tl.where(bid == bid, bid, float("-inf"))
        best = tl.max(bid, 0)
        # One reduction finds the first winner and its offer.
        winner = tl.min(tl.where(bid == best, node * (spent + 1) + offer, BLOCK * (spent + 1)), 0)
        taken = winner % (spent + 1)
        rank = taken % CHOICES
        # With no offer left, the remaining nodes stay dead.
        is_winner = node == tl.where(best > float("-inf"), winner // (spent + 1), -1)
        is_new = node == tl.where(best > float("-inf"), new, -1)

        score = tl.where(is_new, best, score)
        choice = tl.where(is_new, taken, choice)
        parent = tl.where(is_new, winner // (spent + 1), parent)
        below = taken - rank + CHOICES
        if follows_ptr is not None:
            follows = tl.load(follows_ptr + request * follows_stride + taken, taken < spent, -1)
            below = tl.where(follows < 0, spent, follows * CHOICES)
        offer = tl.where(is_new, below, offer)
        offer = tl.where(is_winner, tl.where(rank + 1 < max_children, taken + 1, spent), offer)

    token = tl.load(choice_tokens_ptr + choice, choice < spent, -1)
    tl.store(drafts_ptr + request * (SIZE - 1) + node - 1, token, (node > 0) & (node < SIZE))
    tl.store(parents_ptr + slot * SIZE + node, parent, node < SIZE)


def build_best_first(
    choices: Choices, trees: Trees, idx_mapping: Tensor, follows: Tensor | None = None
) -> Tensor:
    """The parents go to `trees`. The tokens are returned as [requests, N], likeliest first."""
    assert choices.tokens.is_contiguous() and choices.scores.is_contiguous()
    drafts = idx_mapping.new_empty(len(idx_mapping), trees.size - 1, dtype=torch.int64)
    _best_first_kernel[(len(idx_mapping),)](
        drafts,
        choices.tokens,
        choices.scores,
        follows,
        0 if follows is None else follows.stride(0),
        idx_mapping,
        trees.is_chain,
        trees.parents,
        SIZE=trees.size,
        LISTS=choices.tokens.shape[1],
        CHOICES=choices.tokens.shape[2],
        BLOCK=next_power_of_2(trees.size),
        num_warps=1,
    )
    return drafts


class BestFirstBuilder(Builder):
    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        choices, follows = candidates.choices, candidates.follows
        return build_best_first(choices, self.trees, batch.idx_mapping, follows)
