"""Reads a drafter's kind and depth from its config."""

import json
from pathlib import Path
from typing import Any

from graft.errors import GraftError

# Autoregressive drafters have no trained depth to read.
DEFAULT_DEPTH = 4


def speculative_config(model: str, drafter: str, depth: int | None) -> dict[str, Any]:
    """vLLM's --speculative-config for a chain from this drafter."""
    config = _read_config(drafter)
    method = _method(config, is_target=drafter == model)
    return {
        "method": method,
        "model": drafter,
        "num_speculative_tokens": depth or _trained_depth(drafter, method, config),
    }


def _read_config(drafter: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download  # slow to import, and only `serve` needs it

    try:
        is_folder = Path(drafter).is_dir()
        path = (
            Path(drafter, "config.json") if is_folder else hf_hub_download(drafter, "config.json")
        )
        config = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GraftError(
            f"Cannot read config.json of the drafter {drafter!r}, as a folder or as a Hugging "
            f"Face model: {error}"
        ) from None
    if not isinstance(config, dict):
        raise GraftError(f"config.json of the drafter {drafter!r} is not a JSON object.")
    return config


def _method(config: dict[str, Any], is_target: bool) -> str:
    if kind := config.get("speculators_model_type"):
        return kind
    names = f"{config.get('architectures')} {config.get('model_type')}".lower()
    for method in ("dspark", "dflash", "eagle3", "eagle", "mtp"):
        if method in names:
            return method
    if "dflash_config" in config:
        return "dflash"
    if "draft_vocab_size" in config:
        return "eagle3"
    text = config.get("text_config") or config
    has_mtp_head = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    return "mtp" if "assistant" in names or (is_target and has_mtp_head) else "draft_model"


def _trained_depth(drafter: str, method: str, config: dict[str, Any]) -> int:
    if method not in ("dflash", "dspark"):
        return DEFAULT_DEPTH
    block = config | (config.get("dflash_config") or {})
    if not isinstance(block.get("block_size"), int):
        raise GraftError(f"The drafter {drafter!r} has no block_size in its config. Give --depth.")
    # A block's first row holds the last sampled token. In most DFlash models it drafts nothing.
    return block["block_size"] - (0 if block.get("sample_from_anchor", method == "dspark") else 1)
