"""Every builder writes the parents into `Trees`, and returns the nodes' tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..batch import TreeBatch
from ..candidates.answers import Answer
from ..candidates.arrivals import Arrival
from ..candidates.choices import Candidates
from ..candidates.hints import Hints
from ..candidates.sketches import GrammarSketches
from ..shape import Shape
from ..trees import Trees
from ..verify.masks import DeviceMasks


class GrammarClues(NamedTuple):
    """A step's masks tell the builder this much about the tokens that come next."""

    hints: Hints | None = None
    sketches: GrammarSketches | None = None

    @property
    def key(self) -> tuple[int, bool]:
        """In batches of one size, clues with the same key have the same shapes and addresses."""
        return len(self.hints.requests) if self.hints else 0, self.sketches is not None


class Builder(ABC):
    # [max_num_reqs, size]: the chance that each node's whole path is accepted, if it learns that
    survival: Tensor | None = None

    def __init__(self, shape: Shape, trees: Trees) -> None:
        self.shape, self.trees = shape, trees

    @abstractmethod
    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        """The tokens are returned as [requests, N], with -1 for a dead node."""

    def add_request(self, arrival: Arrival) -> None:  # noqa: B027
        """A new request's first tree is about to be built."""

    def remember(self, answers: Sequence[Answer]) -> None:  # noqa: B027
        """With --memory, the builder gets the answers of the requests that have finished."""

    def see_masks(
        self, batch: TreeBatch, masks: DeviceMasks, cu_num_logits: Tensor
    ) -> GrammarClues:
        return GrammarClues()

    def see_logits(  # noqa: B027
        self, logits: Tensor, cu_num_logits: Tensor, idx_mapping: Tensor, num_sampled: Tensor
    ) -> None:
        """The target's own logits have verified the trees of one chunk of the batch."""

    def reset(self) -> None:  # noqa: B027
        """vLLM's warm-up has ended, and nothing is to be learned from its requests."""

    def forget(self) -> None:  # noqa: B027
        """The target has new weights. A request's own text still holds."""
