"""`Trees` holds the GPU tensors that all stages share.

Throughout the tree's code, K is the drafter's depth and N the number of nodes beside the root. A
slot is a request's index in vLLM's per-request buffers, to which `idx_mapping` maps a batch's
requests. A row is one token of the batch. A dead node keeps its row, but can never be accepted.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .rounding import cdiv, next_power_of_2


@dataclass(frozen=True)
class Trees:
    """Each request's slot holds one tree. Node 0 is the root: the last token sampled.

    A parent always precedes its children. So any prefix of the nodes is a tree, and so is whatever
    an earlier request left in the slot.
    """

    is_chain: Tensor  # [max_num_reqs]: build a chain for this request
    parents: Tensor  # [max_num_reqs, size], from the builder; the root is its own parent
    # From `place`:
    idx_mapping: Tensor  # [max_num_reqs]: the slot of each request in the batch
    tokens: Tensor  # [max_num_reqs, size]; -1 for a dead node
    depths: Tensor  # [max_num_reqs, size]
    # [max_num_reqs, size, words]: bit n is set if node n is on the path to this node
    ancestors: Tensor
    # From `walk`:
    paths: Tensor  # [max_num_reqs, max_depth + 1]: the accepted node at each depth
    # [1], from `place`: the requests of the batch that have a tree; 0 again after the step
    num_trees: Tensor

    @classmethod
    def allocate(
        cls, max_num_reqs: int, nodes: int, max_depth: int, device: torch.device
    ) -> "Trees":
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(max_num_reqs, *shape, dtype=torch.int32, device=device)

        size = nodes + 1
        return cls(
            is_chain=zeros(),
            parents=zeros(size),
            idx_mapping=zeros(),
            tokens=zeros(size),
            depths=zeros(size),
            ancestors=zeros(size, next_power_of_2(cdiv(size, 32))),
            paths=zeros(max_depth + 1),
            num_trees=torch.zeros(1, dtype=torch.int32, device=device),
        )

    @property
    def size(self) -> int:
        """A tree has this many nodes, the root included."""
        return self.parents.shape[1]

    @property
    def max_depth(self) -> int:
        return self.paths.shape[1] - 1

    def as_chains(self) -> "Trees":
        """In every slot of the result, each node follows the one before it."""
        max_num_reqs, size, words = self.ancestors.shape
        node, first = torch.arange(size), 32 * torch.arange(words)
        ancestors = (1 << (node[:, None] + 1 - first).clamp(0, 32)) - 1
        return replace(
            self,
            depths=node.to(self.depths).repeat(max_num_reqs, 1),
            ancestors=ancestors.to(self.ancestors).repeat(max_num_reqs, 1, 1),
        )
