"""For some layers, vLLM's metadata is built only for the requests that have no tree."""

from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import LayerState

from ....layers.attention.backend import Backend
from ....layers.rows import TreeRows
from .. import drafter_layers
from ..metadata import TreeMetadata, TreeMetadataBuilder
from .kind import TreeAttention, backend_for, describe


class TreesApart(TreeAttention):
    def metadata_builder(self, group: AttentionGroup) -> TreeMetadataBuilder:
        return TreeMetadataBuilder(group, self.layout, self.trees)

    def attach(self, runner: GPUModelRunner) -> None:
        """A drafter's first pass takes the target's metadata, with the rows for a chain."""
        layers, chains = runner.compilation_config.static_forward_context, self.trees.as_chains()
        for layer in (layers[name] for name in drafter_layers(runner)):
            if self.handles(layer):
                self.backends[layer] = backend_for(describe(layer), chains)
                LayerState.of(layer).attend_otherwise = self.forward

    def forward(self, layer: Attention, *inputs: Any) -> bool:
        return isinstance(inputs[3], TreeMetadata) and super().forward(layer, *inputs)

    def _plan(self, backend: Backend, metadata: TreeMetadata) -> tuple[TreeRows, Any, Any]:
        return metadata.rows, backend.plan(metadata.rows), metadata.rest
