"""A dead row holds whatever the experts' workspace did, even NaN. It must not reach a live row.

Attention multiplies a masked value by zero, which keeps a NaN. So with plain attention and with the
trees' kernels, a dead row gets no KV slot. vLLM's MLA and recurrent kernels may also read it from
the batch. There the experts' output is cleared, which makes it an ordinary rejected draft.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graft.settings import Settings

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def needs_clearing(model: ModelConfig, settings: Settings) -> bool:
    is_chain = settings.given().get("tree") in (None, "path")
    return bool(is_chain and (model.use_mla or model.is_hybrid or model.is_attention_free))


def moe_layers(model: nn.Module) -> list[MoERunner]:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    return [module for module in model.modules() if isinstance(module, MoERunner)]


def clear_dead_rows(output: Any) -> None:
    """An output whose routes are yet to be summed is no tensor. That sum skips expert -1."""
    import torch
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    if torch.is_tensor(output) and (is_dead := get_moe_padding_mask(len(output))) is not None:
        output.masked_fill_(is_dead[:, None], 0)
