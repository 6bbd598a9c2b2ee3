"""The load format `graft_random`: the same random weights in every engine.

Unlike vLLM's dummy ones, they are large enough for every layer to matter, and fill in the rest of
what a drafter's checkpoint holds.
"""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("graft_random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        for name, weight in model.state_dict().items():
            if name.endswith("token_ordering"):
                weight.copy_(torch.randperm(len(weight)))
            elif weight.dim() > 1:
                weight.normal_(0, weight.shape[1] ** -0.5)
            elif "norm" in name or "layer_scalar" in name:
                # With scales of 1, a chain would double any rounding error at each step.
                scale = len(weight) ** -0.5 if "q_norm" in name else 0.5 if "post_" in name else 1
                weight.normal_(1, 0.1).mul_(scale)
        # Otherwise EAGLE-3 would trade its small head for the target's.
        vars(model)["has_own_lm_head"] = True
