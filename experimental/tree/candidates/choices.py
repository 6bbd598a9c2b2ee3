"""A drafter returns `Candidates`, from which a builder makes trees."""

from typing import NamedTuple

import torch
from torch import Tensor


class Choices(NamedTuple):
    """The drafter's tokens stand in lists, sorted best first: [requests, lists, choices].

    Each list holds the candidates for one next token. The first K lists are those along the
    drafter's chain of first choices.
    """

    tokens: Tensor
    scores: Tensor  # log-probabilities

    @classmethod
    def allocate(cls, size: tuple[int, int, int], device: torch.device) -> "Choices":
        return cls(*(torch.zeros(size, dtype=t, device=device) for t in (torch.long, torch.float)))

    def along_chain(self, depth: int) -> "Choices":
        return Choices(self.tokens[:, :depth], self.scores[:, :depth])


class Candidates(NamedTuple):
    choices: Choices
    # Of the same shape: the list that continues each candidate, or -1 for none. With None, every
    # candidate of list i is continued by list i + 1.
    follows: Tensor | None
    temperatures: Tensor  # [max_num_reqs], at which the choices were ranked
    depth: int | None = None  # the lists that are filled, if not all; needs `follows` to be None
    # [max_num_reqs, K], from vLLM's acceptance estimator: the chance of each first choice
    predictions: Tensor | None = None


def list_of(step: int, lane: int, depth: int, width: int) -> int:
    """A drafter of W branches fills this list in that pass and lane. Pass 0 has only lane 0."""
    return depth + (step - 1) * (width - 1) + lane - 1 if lane and step else step
