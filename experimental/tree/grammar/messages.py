"""Trees pass from the worker to the scheduler, and masks pass back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


def parents_of(packed: Tensor) -> Tensor:
    """A dead node's parent is the root."""
    return (packed >> _TOKEN_BITS).clamp_(min=0).int()


class Tree(NamedTuple):
    """The arrays are indexed by node, the root included. Dead nodes are nobody's children."""

    tokens: np.ndarray
    first_child: np.ndarray  # or -1
    next_sibling: np.ndarray  # or -1

    def children(self, node: int) -> list[int]:
        """The best child comes first."""
        found, child = [], self.first_child.item(node)
        while child >= 0:
            found.append(child)
            child = self.next_sibling.item(child)
        return found


class Forest(NamedTuple):
    """A step's trees lie one after another, each up to its last live node."""

    nodes: np.ndarray  # [4, nodes] of int64: the fields of `Tree`, and the parents
    starts: list[int]  # [trees + 1]

    @classmethod
    def unpack(cls, drafts: Sequence[Sequence[int]]) -> "Forest":
        tokens: list[int] = []
        first_child: list[int] = []
        next_sibling: list[int] = []
        parents: list[int] = []
        starts = [0]
        for packed in drafts:
            start, last = starts[-1], len(packed)
            while last and packed[last - 1] < 0:
                last -= 1
            for each in (tokens, first_child, next_sibling, parents):
                each += [-1] * (last + 1)
            for node in range(last, 0, -1):
                if packed[node - 1] >= 0:
                    parent, tokens[start + node] = divmod(packed[node - 1], 1 << _TOKEN_BITS)
                    next_sibling[start + node] = first_child[start + parent]
                    first_child[start + parent], parents[start + node] = node, start + parent
            starts.append(start + last + 1)
        nodes = np.array([tokens, first_child, next_sibling, parents], np.int64)
        nodes[0].clip(min=0, out=nodes[0])
        return cls(nodes, starts)

    @property
    def tokens(self) -> np.ndarray:
        return self.nodes[0]

    @property
    def parents(self) -> np.ndarray:
        """A parent is an index in the whole forest. A root or a dead node has -1."""
        return self.nodes[3]

    def tree(self, index: int) -> Tree:
        own = slice(*self.starts[index : index + 2])
        return Tree(self.nodes[0, own], self.nodes[1, own], self.nodes[2, own])


class Masks(NamedTuple):
    """A step's masks take the place of the array in vLLM's `GrammarOutput`.

    For a worker in the scheduler's process, the grammars write `bits` in pinned memory. So the CPU
    never copies a mask, but some rows hold none.
    """

    bits: Tensor | np.ndarray  # [rows, words] of int32: a set bit allows its token
    of_node: np.ndarray  # [requests, nodes] of int32: each node's row of `bits`, or NO_MASK
    grammars: list[int]  # a number for each request's grammar
    hints: np.ndarray | None = None  # [requests, tokens] of int32, as in `Hints`

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the masks in use travel to another process."""
        used = np.unique(self.of_node[self.of_node != NO_MASK])
        of_node = np.where(self.of_node == NO_MASK, NO_MASK, used.searchsorted(self.of_node))
        return Masks, (np.asarray(self.bits)[used], of_node.astype(np.int32), *self[2:])
