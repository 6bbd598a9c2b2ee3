"""Trees pass from the worker to the scheduler, and masks pass back."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

NO_MASK = -1
_TOKEN_BITS = 32


def pack(tokens: Tensor, parents: Tensor) -> Tensor:
    """Each draft carries its parent in its high bits. A dead node stays -1.

    vLLM's scheduler only counts a request's drafts, cuts them to a prefix, pads them with -1 and
    hands them to the grammar. So a packed tree arrives whole, in the step that verifies it.
    """
    return tokens | parents.long() << _TOKEN_BITS


class Tree(NamedTuple):
    """The lists are indexed by node, the root included. Dead nodes are nobody's children."""

    tokens: list[int]
    first_child: list[int]  # or -1
    next_sibling: list[int]  # or -1

    @classmethod
    def unpack(cls, drafts: list[int]) -> "Tree":
        size = len(drafts) + 1
        tree = cls([0] * size, [-1] * size, [-1] * size)
        for node in range(size - 1, 0, -1):
            if drafts[node - 1] >= 0:
                parent, tree.tokens[node] = divmod(drafts[node - 1], 1 << _TOKEN_BITS)
                tree.next_sibling[node], tree.first_child[parent] = tree.first_child[parent], node
        return tree

    def children(self, node: int) -> list[int]:
        """The best child comes first."""
        found, child = [], self.first_child[node]
        while child >= 0:
            found.append(child)
            child = self.next_sibling[child]
        return found


class Masks(NamedTuple):
    """A step's masks take the place of the array in vLLM's `GrammarOutput`."""

    bits: np.ndarray  # [masks, words] of int32: a set bit allows its token
    of_node: np.ndarray  # [requests, nodes] of int32: each node's row of `bits`, or NO_MASK
    hints: np.ndarray | None = None  # [requests, tokens] of int32, as in `Hints`
    grammars: list[int] | None = None  # a number for each request's grammar
