"""The GPU tensors that all stages share: the drafter's candidates, and the trees built from them.

Throughout the tree's code, K is the drafter's depth and N the number of nodes beside the root. A
slot is a request's index in vLLM's per-request buffers, and a row is one token of the batch. A dead
node keeps its row, but can never be accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Choices(NamedTuple):
    """The drafter's candidate tokens, in lists sorted best first: [requests, lists, choices].

    Each list holds the candidates for one next token. The first K lists are those along the
    drafter's chain of first choices. Builders also take a tensor `follows` of the same shape, which
    gives the list that continues each candidate, or -1 for none. Where `follows` is None, every
    candidate of list i is continued by list i + 1.
    """

    tokens: Tensor
    scores: Tensor  # log-probabilities

    @classmethod
    def allocate(cls, size: tuple[int, int, int], device: torch.device) -> "Choices":
        return cls(*(torch.zeros(size, dtype=t, device=device) for t in (torch.long, torch.float)))

    def along_chain(self, depth: int) -> "Choices":
        return Choices(self.tokens[:, :depth], self.scores[:, :depth])


@dataclass(frozen=True)
class Trees:
    """One tree for each request slot. Node 0 is the root: the last token sampled.

    A parent always precedes its children. So any prefix of the nodes is a tree, and so is whatever
    an earlier request left in the slot.
    """

    is_chain: Tensor  # [slots]: build a chain for this request
    parents: Tensor  # [slots, size], from the builder; the root is its own parent
    # From `place`:
    slots: Tensor  # [slots]: the slot of each request in the batch
    tokens: Tensor  # [slots, size]; -1 for a dead node
    depths: Tensor  # [slots, size]
    ancestors: Tensor  # [slots, size, words]: bit n is set if node n is on the path to this node
    # From `walk`:
    paths: Tensor  # [slots, max_depth + 1]: the accepted node at each depth
    # [1], from `place`: the requests of the batch that have a tree; 0 again after the step
    count: Tensor | None = None

    @classmethod
    def allocate(cls, slots: int, nodes: int, max_depth: int, device: torch.device) -> "Trees":
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(slots, *shape, dtype=torch.int32, device=device)

        size = nodes + 1
        return cls(
            is_chain=zeros(),
            parents=zeros(size),
            slots=zeros(),
            tokens=zeros(size),
            depths=zeros(size),
            ancestors=zeros(size, triton.next_power_of_2(triton.cdiv(size, 32))),
            paths=zeros(max_depth + 1),
            count=torch.zeros(1, dtype=torch.int32, device=device),
        )

    @property
    def size(self) -> int:
        """Nodes, the root included."""
        return self.parents.shape[1]

    @property
    def max_depth(self) -> int:
        return self.paths.shape[1] - 1
