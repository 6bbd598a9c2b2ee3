"""With `--scores drafter`, a path is the drafter's own chain."""

from torch import Tensor

from ..batch import TreeBatch
from ..candidates.choices import Candidates
from .builder import Builder, GrammarClues


class ChainBuilder(Builder):
    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        return candidates.choices.tokens[: len(batch.idx_mapping), : self.shape.nodes, 0].clone()
