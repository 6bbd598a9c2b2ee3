"""A star is the drafter's chain, with its second choices as leaves, then its third, and so on."""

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
def _star_kernel(
    drafts_ptr: tl.tensor,
    choice_tokens_ptr: tl.tensor,
    choices_stride: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    is_chain_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    NODES: tl.constexpr,
    DEPTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(idx_mapping_ptr + request)
    width = tl.where(tl.load(is_chain_ptr + slot) != 0, 1, CHOICES)

    draft = tl.arange(0, BLOCK)
    rank = draft // DEPTH
    parent = draft % DEPTH  # the chain's node at each depth has that depth as its number
    live = (draft < NODES) & (rank < width)
    token = tl.load(
        choice_tokens_ptr + request * choices_stride + parent * CHOICES + rank, live, -1
    )
    tl.store(drafts_ptr + request * NODES + draft, token, draft < NODES)
    tl.store(parents_ptr + slot * (NODES + 1) + 1 + draft, parent, draft < NODES)


def build_star(choices: Choices, trees: Trees, idx_mapping: Tensor) -> Tensor:
    """The parents go to `trees`, and the tokens are returned as [requests, N]."""
    assert choices.tokens[0].is_contiguous()
    nodes = trees.size - 1
    drafts = idx_mapping.new_empty(len(idx_mapping), nodes, dtype=torch.int64)
    _star_kernel[(len(idx_mapping),)](
        drafts,
        choices.tokens,
        choices.tokens.stride(0),
        idx_mapping,
        trees.is_chain,
        trees.parents,
        NODES=nodes,
        DEPTH=choices.tokens.shape[1],
        CHOICES=choices.tokens.shape[2],
        BLOCK=next_power_of_2(nodes),
        num_warps=1,
    )
    return drafts


class StarBuilder(Builder):
    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        chain = candidates.choices.along_chain(self.shape.depth)
        return build_star(chain, self.trees, batch.idx_mapping)
