"""With --drafter-window, DFlash attends only to recent tokens, so its cost stops growing.

Mirrors vllm.model_executor.models.qwen3_dflash._resolve_layer_attention
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.errors import GraftError

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig


def give_window(spec: SpeculativeConfig, tokens: int) -> None:
    from vllm.model_executor.models.qwen3_dflash import dflash_has_any_sliding

    if spec.custom_method != "graft_tree_dflash":
        raise GraftError("--drafter-window is only for a DFlash drafter. Leave it out.")
    model = spec.draft_model_config.hf_config
    if dflash_has_any_sliding(model):
        raise GraftError("This drafter has a window of its own. Leave out --drafter-window.")
    window = {"use_swa": True, "swa_window_size": tokens}
    model.dflash_config = getattr(model, "dflash_config", {}) | window
