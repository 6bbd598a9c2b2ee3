"""Each folder here joins one kind of vLLM's layers to the trees. Its kind.py defines KIND.

Uses vllm.v1.worker.gpu.spec_decode.speculator.DraftModelSpeculator
"""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from graft.errors import GraftError

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.utils import AttentionGroup

    from ...batch import Layout
    from ...layers import LayerKind
    from ...trees import Trees

# The remedy for whatever stands only in the way of side branches.
ONE_PATH = "Give --tree auto, or path, to verify one path."
OR_ONE_PATH = "or give --tree auto, or path, to verify one path."


def kinds() -> list[type[LayerKind]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return [importlib.import_module(f"{__name__}.{name}.kind").KIND for name in names]


def check_layer(name: str, layer: Any) -> type[LayerKind]:
    """A layer's kind is returned if it can run a tree. Any other layer is refused."""
    for kind in kinds():
        if kind.handles(layer):
            kind.check(layer)
            return kind
    raise GraftError(
        f"Trees do not work with {type(layer).__name__} layers, such as {name}. {ONE_PATH}"
    )


def drafter_layers(runner: GPUModelRunner) -> Collection[str]:
    """Only a pipeline's last stage has a drafter."""
    return runner.speculator.draft_attn_layer_names if runner.speculator else ()


class TargetLayers:
    """The target's layers are sorted by kind. The drafter's layers only ever see a chain."""

    def __init__(
        self,
        runner: GPUModelRunner,
        groups: list[list[AttentionGroup]],  # by KV group
        trees: Trees,
        layout: Callable[[], Layout],
    ) -> None:
        self.by_name = runner.compilation_config.static_forward_context
        self.members: dict[type[LayerKind], list[tuple[Any, int]]] = {}
        for group in (group for each in groups for group in each):
            for name in group.layer_names:
                if name not in drafter_layers(runner):
                    own = self.members.setdefault(check_layer(name, self.by_name[name]), [])
                    own.append((self.by_name[name], group.kv_cache_group_id))
        self.kinds = [kind(trees, layout) for kind in self.members]
        self.groups = [[*map(self._with_builder, each)] for each in groups]

    def _with_builder(self, group: AttentionGroup) -> AttentionGroup:
        """A group may hold a drafter's layers too, whose first pass takes the same metadata."""
        layer = self.by_name[group.layer_names[0]]
        for kind in self.kinds:
            if kind.handles(layer) and (builder := kind.metadata_builder(group)):
                return dataclasses.replace(group, metadata_builders=[builder])
        return group

    def join(self, runner: GPUModelRunner) -> None:
        """From here on, the layers call their kinds. They must have their caches."""
        for kind in self.kinds:
            kind.attach(runner)
            kind.join(self.members[type(kind)])
