"""A traversal takes a request's grammar through its tree, depth first, and leaves it as it was."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from vllm.v1.structured_output import ConstraintBounds
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from ...grammar.messages import NO_MASK, Forest, Tree

# It marks a row's first word. A mask that happens to begin so is left out, which costs only speed.
_UNTOUCHED = 0x5A3C96E1
_FIRST_WORDS = 16  # Vocabularies begin with single characters, of which nearly any mask allows one.


def masked_rows(bits: np.ndarray, forest: Forest, rows: np.ndarray) -> np.ndarray:
    """Each node gets its row of `bits`, or NO_MASK. `rows` has those within the node's own tree.

    xgrammar clears the row of a node that is forbidden or ends the grammar, and skips others. To
    read every row would take half as long as to write it, so cheaper signs come first.
    """
    starts, tokens, parents = forest.starts[:-1], forest.tokens, forest.parents
    own = np.where(rows == NO_MASK, NO_MASK, np.repeat(starts, np.diff(forest.starts)) + rows)
    is_allowed = (bits[own[parents], tokens >> 5] >> (tokens & 31) & 1) > 0
    has_mask = (own != NO_MASK) & (parents >= 0) & is_allowed & (bits[own, 0] != _UNTOUCHED)
    for node in np.flatnonzero(has_mask & ~bits[own, :_FIRST_WORDS].any(1)):
        has_mask[node] = bits[own[node]].view(np.uint32).max() > 0
    has_mask[starts] = True  # a root has its mask, even if that allows nothing
    return np.where(has_mask, own, NO_MASK)


class Traversal:
    """A `from_` method starts the traversal. The best path comes first, in case time runs out."""

    def __init__(
        self,
        grammar: StructuredOutputGrammar,
        tree: Tree,
        bits: np.ndarray,  # [nodes, words]: room for the masks
        of_node: np.ndarray,  # [nodes], all NO_MASK: it gets each node's row of `bits`
        seconds: float = math.inf,
    ) -> None:
        self.grammar, self.tree, self.bits, self.of_node = grammar, tree, bits, of_node
        self.seconds, self.deadline = seconds, time.perf_counter() + seconds

    def from_grammar(self) -> None:
        """The grammar already constrains the request at the root."""
        if self.grammar.is_terminated():  # and the request goes on, as with ignore_eos
            self.bits[0], self.of_node[:] = -1, 0
        elif isinstance(self.grammar, XgrammarGrammar) and self.tree.first_child[0] >= 0:
            self._in_one_call(self.grammar)
        else:
            self._constrain(0)

    def from_reasoning(
        self,
        bounds_of: Callable[[list[int]], ConstraintBounds],  # of a path's tokens
        banned: Sequence[int],  # while the request reasons
    ) -> None:
        """The request is still reasoning, and its grammar starts where that ends."""
        self.bits[0] = -1
        for token in banned:
            self.bits[0].view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
        self._reason(0, [], bounds_of)

    def _in_one_call(self, grammar: XgrammarGrammar) -> None:
        """Every node gets its own row. `masked_rows` tells which of those hold a mask."""
        self.bits[:, 0], self.of_node[:] = _UNTOUCHED, np.arange(len(self.bits))
        tokens, first_child, next_sibling = self.tree
        limit = self.seconds if self.seconds < math.inf else -1.0
        grammar.matcher.traverse_draft_tree(first_child, next_sibling, tokens, self.bits, limit)

    def _reason(
        self, node: int, path: list[int], bounds_of: Callable[[list[int]], ConstraintBounds]
    ) -> None:
        self.of_node[node] = 0  # all the nodes that still reason share the root's mask
        for child in self._open_children(node):
            if time.perf_counter() > self.deadline:
                return
            longer = [*path, self.tree.tokens.item(child)]
            bounds = bounds_of(longer)
            if bounds.constraint_start > len(longer):
                self._reason(child, longer, bounds_of)
            elif bounds.grammar_start == len(longer):
                self._constrain(child)
            elif bounds.grammar_start == len(path):  # the end is also content, as a tool call is
                self._enter(child)

    def _constrain(self, node: int) -> None:
        self.grammar.fill_bitmask(torch.from_numpy(self.bits), node)
        self.of_node[node] = node
        for child in self._open_children(node):
            if time.perf_counter() > self.deadline:
                return
            self._enter(child)

    def _enter(self, node: int) -> None:
        if self._advance(node):
            self.grammar.rollback(1)

    def _advance(self, node: int) -> bool:
        """The grammar takes the node's token and masks its subtree. False means it refused."""
        is_taken = self.grammar.accept_tokens("", [self.tree.tokens.item(node)])
        # The token that ends the grammar needs no node: the target samples it at the parent.
        if is_taken and not self.grammar.is_terminated():
            self._constrain(node)
        return is_taken

    def _open_children(self, node: int) -> list[int]:
        """A child is open if the node's mask allows its token."""
        mask, tokens = self.bits[self.of_node[node]], self.tree.tokens.item
        return [
            child
            for child in self.tree.children(node)
            if mask.item(tokens(child) // 32) >> tokens(child) % 32 & 1
        ]


class CopyingTraversal(Traversal):
    """Some llguidance grammars are copied at each node, since a rollback would break them."""

    grammar: GuidanceGrammar

    @staticmethod
    def is_needed(grammar: StructuredOutputGrammar, source: str | None) -> bool:
        """A rule with `stop` or `max_tokens` needs copies. A false match costs only time."""
        has_option = source is not None and ("stop" in source or "max_tokens" in source)
        return has_option and isinstance(grammar, GuidanceGrammar)

    def _enter(self, node: int) -> None:
        before = self.grammar
        self.grammar = replace(before, ll_matcher=before.ll_matcher.deep_copy())
        self._advance(node)
        self.grammar = before
