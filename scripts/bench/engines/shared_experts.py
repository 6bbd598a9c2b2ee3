"""The load format `graft_shared_experts` gives dummy weights, and all layers the same experts.

So two engines of many layers fit on a GPU. One layer's experts are far larger than the GPU's cache,
so each layer still has to read them from memory.
"""

from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("graft_shared_experts")
class SharedExpertsLoader(DummyModelLoader):
    def load_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        create = UnquantizedFusedMoEMethod.create_weights
        first: dict[str, torch.Tensor] = {}

        def create_once(method: Any, layer: Any, **sizes: Any) -> None:
            create(method, layer, **sizes)
            for name in ("w13_weight", "w2_weight"):
                weight = getattr(layer, name)
                weight.data = first.setdefault(name, weight.data)

        with mock.patch.object(UnquantizedFusedMoEMethod, "create_weights", create_once):
            model: torch.nn.Module = super().load_model(*args, **kwargs)
        return model
