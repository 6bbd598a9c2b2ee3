"""GLM-5.3-Flash's indexer selects pools of tokens. Its attention is the sparse kind's."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def has_pools(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "index_kpool")
