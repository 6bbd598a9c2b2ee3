"""How each kind of layer runs a tree. A kind is a folder here, whose kind.py defines KIND.

Uses vllm.v1.worker.gpu.spec_decode.speculator.DraftModelSpeculator
"""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.config import CUDAGraphMode

from graft.errors import GraftError

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from ..trees import Trees


@dataclasses.dataclass
class Split:
    """Divides a batch into the requests with trees, which vLLM sorts first, and the rest."""

    requests: int
    tokens: int
    is_mixed: bool  # whether other requests follow
    # Attention metadata for those other requests, cached by id() of the whole batch's metadata.
    rest: dict[int, Any] = dataclasses.field(default_factory=dict)
    rows: int | None = None  # of the largest tree
    # Not None in a graph that serves any batch. There the device knows the split, and the numbers
    # above are only its limits. Holds what the step's layers work out once and share.
    plans: dict[Any, Any] | None = None


class Accepted(NamedTuple):
    """With `Trees.paths`, the accepted path of each request that had a tree."""

    row_starts: Tensor  # [requests + 1]
    slots: Tensor  # [requests]
    lengths: Tensor  # [requests]: nodes on the path, the root included


class LayerKind(ABC):
    """Runs trees through one kind of layer. One instance serves all of a model's such layers."""

    def __init__(self, trees: Trees) -> None:
        self.trees = trees
        self.split: Split | None = None  # None outside a real step: graph capture, dummy runs
        self.shares_graphs = False  # whether some graphs take trees and prefills together

    @staticmethod
    @abstractmethod
    def handles(layer: Any) -> bool: ...

    @staticmethod
    @abstractmethod
    def check(layer: Any) -> None:
        """Raise GraftError if this layer cannot run a tree. It may have no weights yet."""

    @staticmethod  # noqa: B027
    def prepare(layer: Any, config: VllmConfig) -> None:
        """Runs after `check`, before vLLM compiles the model and sizes its cache."""

    def attach(self, runner: GPUModelRunner) -> None:  # noqa: B027
        """Take what the kind needs from the model runner. Runs before `join`."""

    @abstractmethod
    def join(self, layers: list[tuple[Any, int]]) -> None:
        """Have these layers call `forward`. Each comes with its KV group, and has its cache."""

    @abstractmethod
    def forward(self, layer: Any, *inputs: Any) -> bool:
        """Compute the layer so that each node sees only its ancestors. False leaves it to vLLM."""

    @abstractmethod
    def commit(self, accepted: Accepted, kv_slots: Tensor) -> None:
        """Leave the caches as if only the accepted paths had run. `kv_slots` is [groups, rows]."""


def kinds() -> dict[str, type[LayerKind]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return {name: importlib.import_module(f"{__name__}.{name}.kind").KIND for name in names}


def check_layer(name: str, layer: Any) -> type[LayerKind]:
    """The layer's kind, if it can run a tree."""
    for kind in kinds().values():
        if kind.handles(layer):
            kind.check(layer)
            return kind
    raise GraftError(
        f"Trees do not work with {type(layer).__name__} layers, such as {name}. Leave out --tree "
        "to get a chain."
    )


def join_layers(runner: GPUModelRunner, trees: Trees) -> list[LayerKind]:
    """Route the target's layers through their kinds. Returns one instance for each kind in use."""
    members: dict[type[LayerKind], list[tuple[Any, int]]] = {}
    for name, (layer, group) in target_layers(runner).items():
        members.setdefault(check_layer(name, layer), []).append((layer, group))
    joined = [kind(trees) for kind in members]
    for kind in joined:
        kind.shares_graphs = runner.cudagraph_manager.cudagraph_mode == CUDAGraphMode.FULL
        kind.attach(runner)
        kind.join(members[type(kind)])
    return joined


def target_layers(runner: GPUModelRunner) -> dict[str, tuple[Attention, int]]:
    """Each layer and its KV group, by name. The drafter's layers only ever see a chain."""
    layers = runner.compilation_config.static_forward_context
    return {
        name: (layers[name], group.kv_cache_group_id)
        for groups in runner.attn_groups
        for group in groups
        for name in group.layer_names
        if name not in runner.speculator.draft_attn_layer_names
    }
