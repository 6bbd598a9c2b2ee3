"""Each kind of layer has kernels here that run a tree, and that commit its accepted path.

A `LayerKind` joins them to vLLM's layers. The kinds themselves are in adapters/layers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from ..batch import Layout, TreeBatch
    from ..trees import Trees


class LayerKind(ABC):
    """One instance runs trees through all of a model's layers of one kind, for one KV cache."""

    def __init__(self, trees: Trees, layout: Callable[[], Layout]) -> None:
        """`layout` gives that of the forward pass that is being prepared, run or captured."""
        self.trees, self.layout = trees, layout

    @staticmethod
    @abstractmethod
    def handles(layer: Any) -> bool: ...

    @staticmethod  # noqa: B027
    def check(layer: Any) -> None:
        """This raises GraftError if the layer cannot run a tree. It may have no weights yet."""

    @staticmethod  # noqa: B027
    def prepare(layer: Any, config: Any) -> None:
        """This runs after `check`, before vLLM compiles the model and sizes its cache."""

    def metadata_builder(self, group: Any) -> Any:
        """The result builds the metadata for one of vLLM's `AttentionGroup`s of these layers."""
        return group.get_metadata_builder()

    def attach(self, runner: Any) -> None:  # noqa: B027
        """This takes what the kind needs from vLLM's model runner, just before `join`."""

    @abstractmethod
    def join(self, layers: list[tuple[Any, int]]) -> None:
        """This has the layers call `forward`. Each comes with its KV group, and has its cache."""

    @abstractmethod
    def forward(self, layer: Any, *inputs: Any) -> bool:
        """This computes the layer so that a node sees only its path. False leaves it to vLLM."""

    @abstractmethod
    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        """This leaves the caches as if only the paths in `Trees.paths` had run."""
