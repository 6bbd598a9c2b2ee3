"""Whole branches are laid out one after the other, so any prefix starts with the chain."""

import torch
from torch import Tensor

from ..batch import TreeBatch
from ..candidates.choices import Candidates, list_of
from ..shape import Shape
from ..trees import Trees
from .builder import Builder, GrammarClues


class BranchesBuilder(Builder):
    def __init__(self, shape: Shape, trees: Trees) -> None:
        super().__init__(shape, trees)
        depth, width, device = shape.depth, shape.width, trees.parents.device
        places = [divmod(node, depth) for node in range(shape.nodes)]
        # A branch starts with one of the root's choices, and goes on with first choices.
        choices = [
            list_of(step, lane, depth, width) * width if step else lane for lane, step in places
        ]
        self.choice_of_node = torch.tensor(choices, device=device)
        self.is_side_node = torch.tensor([lane > 0 for lane, _ in places], device=device)
        parents = [node if step else 0 for node, (_, step) in enumerate(places)]
        trees.parents[:, 1:] = torch.tensor(parents)

    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        tokens = candidates.choices.tokens[: len(batch.idx_mapping)]
        assert tokens.shape[2] == self.shape.width
        is_chain = self.trees.is_chain[batch.idx_mapping, None].bool()
        return tokens.flatten(1)[:, self.choice_of_node].masked_fill(
            is_chain & self.is_side_node, -1
        )
