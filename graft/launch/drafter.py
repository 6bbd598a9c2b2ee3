"""Read a drafter's method and depth from its config.

Uses vllm.v1.worker.gpu.spec_decode.speculator_config.SpeculatorConfig
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, get_args

from graft.errors import GraftError

DEFAULT_DEPTH = 4  # This is for an autoregressive drafter that declares no depth.


class Declared(NamedTuple):
    method: str | None = None
    depth: int | None = None


def speculative_config(
    model: str, drafter: str, depth: int | None, **access: Any
) -> dict[str, Any]:
    """Return vLLM's --speculative-config for a chain from this drafter.

    `access` holds what vLLM needs to read it: `trust_remote_code`, `hf_token` and `revision`.
    """
    config = _read_config(drafter, access)
    kind = Declared() if _names_its_kind(config) else _ask_vllm(drafter, config, access)
    method = kind.method or _guess_method(drafter, config, is_target=drafter == model)
    return {
        "method": method,
        "model": drafter,
        "num_speculative_tokens": depth or _trained_depth(drafter, method, config, kind.depth),
    }


def has_mtp_head(model: str, **access: Any) -> bool:
    return _ask_vllm(model, _read_config(model, access), access).method == "mtp"


def _read_config(drafter: str, access: dict[str, Any]) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        path = Path(drafter, "config.json")
        if not Path(drafter).is_dir():
            hub = {"token": access.get("hf_token"), "revision": access.get("revision")}
            path = Path(hf_hub_download(drafter, "config.json", **hub))
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GraftError(
            f"Cannot read config.json of the drafter {drafter!r}, as a folder or as a Hugging "
            f"Face model: {error}"
        ) from None
    if not isinstance(config, dict):
        raise GraftError(f"config.json of the drafter {drafter!r} is not a JSON object.")
    return config


def _names_its_kind(config: dict[str, Any]) -> bool:
    """Return whether the architecture names the method, which saves a ten-second import of vLLM."""
    is_named = re.search("DFlash|Eagle3", str(config.get("architectures")))
    return bool(is_named) and "speculators_config" not in config


def _ask_vllm(drafter: str, config: dict[str, Any], access: dict[str, Any]) -> Declared:
    from vllm.config import ModelConfig, SpeculativeConfig
    from vllm.config.speculative import MTPModelTypes
    from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
    from vllm.utils.import_utils import resolve_obj_by_qualname

    if "speculators_config" in config:
        try:
            declared = SpeculatorsConfig.extract_vllm_speculative_config(config)
        except (ValueError, TypeError) as error:
            raise GraftError(f"vLLM cannot use the drafter {drafter!r}: {error}") from None
        return Declared(declared["method"], declared["num_speculative_tokens"])
    if "model_type" not in config:
        return Declared()
    try:
        overrides = SpeculativeConfig.hf_config_override
        draft = ModelConfig(drafter, runner="draft", hf_overrides=overrides, **access)
    except Exception:
        # vLLM names some architectures only once it is given the method. It reports a config that
        # is really broken as it starts.
        return Declared()
    layers = getattr(draft.hf_config, "n_predict", None)
    method = "mtp" if draft.hf_config.model_type in get_args(MTPModelTypes) else None
    if draft.speculator_config_class:
        method = resolve_obj_by_qualname(draft.speculator_config_class).base_method
    if method == "mtp" and layers == 0:
        return Declared()
    # A single MTP layer can run any number of times. Several run once each.
    return Declared(method, layers if layers != 1 else None)


def _guess_method(drafter: str, config: dict[str, Any], is_target: bool) -> str:
    """Guess the method of a checkpoint that looks like a plain model, or that vLLM cannot load."""
    if kind := config.get("speculators_model_type"):
        return "dflash" if kind in ("dflash2", "dspine") else kind
    names = f"{config.get('architectures')} {config.get('model_type')}".lower()
    for method in ("dspark", "dflash", "eagle3", "eagle", "mtp"):
        if method in names:
            return method
    if "dflash_config" in config or ("assistant" in names and "block_size" in config):
        return "dflash"
    if "draft_vocab_size" in config:
        return "eagle3"
    text = config.get("text_config") or config
    has_head = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    if "assistant" in names or (is_target and has_head):
        return "mtp"
    return "eagle" if not is_target and _is_eagle_1(drafter, config) else "draft_model"


def _is_eagle_1(drafter: str, config: dict[str, Any]) -> bool:
    """Recognise EAGLE-1, whose config is a plain one-layer model's, by the `fc` in its weights."""
    from safetensors import safe_open
    from vllm import ModelRegistry

    if files := list(Path(drafter).glob("*.safetensors")):
        keys = (key for file in files for key in safe_open(file, "numpy").keys())  # noqa: SIM118
        return not {"fc.weight", "model.fc.weight"}.isdisjoint(keys)
    known = ModelRegistry.get_supported_archs()
    has_class = any(f"Eagle{name}" in known for name in config.get("architectures") or [])
    is_named = "eagle" in Path(drafter).name.lower().replace("_", "-").split("-")
    return has_class and (is_named or config.get("num_hidden_layers") == 1)


def _trained_depth(drafter: str, method: str, config: dict[str, Any], declared: int | None) -> int:
    if method not in ("dflash", "dspark") or "speculators_config" in config:
        return declared or DEFAULT_DEPTH
    block = config | (config.get("dflash_config") or {})
    if isinstance(block.get("block_size"), int):
        # A block's first row holds the last sampled token. In most DFlash models it drafts nothing.
        return block["block_size"] - (not block.get("sample_from_anchor", method == "dspark"))
    if not declared:
        raise GraftError(f"The drafter {drafter!r} has no block_size in its config. Give --depth.")
    return declared
