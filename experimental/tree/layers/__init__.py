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
        """`layout` describes the forward pass that is being prepared, run or captured."""
        self.trees, self.layout = trees, layout

    @staticmethod
    @abstractmethod
    def handles(layer: Any) -> bool: ...

    @staticmethod  # noqa: B027
    def check(layer: Any) -> None:
        """A layer that cannot run a tree raises GraftError. It may have no weights yet."""

    @staticmethod  # noqa: B027
    def prepare(layer: Any, config: Any) -> None:
        """A layer is prepared after `check`, before vLLM compiles it and sizes its cache."""

    def metadata_builder(self, group: Any) -> Any:
        """A kind may give vLLM's `AttentionGroup` of such layers another builder. None keeps it."""
        return None

    def attach(self, runner: Any) -> None:  # noqa: B027
        """The kind takes what it needs from vLLM's model runner, just before `join`."""

    @abstractmethod
    def join(self, layers: list[tuple[Any, int]]) -> None:
        """From here on the layers call `forward`. Each has its cache, and names its KV group."""

    @abstractmethod
    def forward(self, layer: Any, *inputs: Any) -> bool:
        """The layer runs so that a node sees only its own path. False leaves it to vLLM."""

    @abstractmethod
    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        """The caches end up as if only the paths in `Trees.paths` had run."""
