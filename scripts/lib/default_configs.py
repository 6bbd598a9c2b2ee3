"""This module makes a config for an architecture of which no checkpoint is at hand."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from scripts.lib import shapes

SMALL = {
    "num_hidden_layers": 2,
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "hidden_act": "silu",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 8192,
}
_GENERIC = SMALL | {"model_type": "llama"}
# Of Kimi-K3's kind, whose delta attention loads a library of its own.
_KIMI = SMALL | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 16,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "mla_use_nope": True,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# Of MiMo-V2-Flash's kind: values are narrower than keys, so the model picks its own backend.
_MIMO = SMALL | {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "model_type": "mimo_v2_flash",
    "head_dim": 192,
    "v_head_dim": 128,
    "hybrid_layer_pattern": [0, 0],
    "moe_layer_freq": [0, 0],
    "layernorm_epsilon": 1e-5,
    "attention_bias": False,
}
_SHAPES: list[dict[str, Any]] = [
    shapes.DEEPSEEK_V41,
    shapes.SPARSE_MLA,
    shapes.GLM_5_3_FLASH_RANK,
    _KIMI,
    _MIMO,
]
_KNOWN = {each["architectures"][0]: each for each in _SHAPES}
# Published configs have these, and vLLM reads them, but many a class has no default.
_OFTEN_MISSING = {
    "first_k_dense_replace": 1,
    "head_dim": 128,
    "indexer_rope_interleave": True,
    "mhc": True,
    "mla_use_nope": True,
    "n_group": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 8,
    "output_gate_type": "silu",
    "rotary_dim": 64,
    "route_norm": True,
    "score_func": "sigmoid",
    "scoring_func": "sigmoid",
    "topk_group": 1,
}


def configs_for(architecture: str) -> Iterator[dict[str, Any]]:
    """The best guess comes first."""
    guesses: list[Callable[[], dict[str, Any]]] = [
        lambda: family_config(architecture),
        lambda: _config_class(architecture)().to_dict(),
        lambda: _filled(family_config(architecture)),
        lambda: _filled(_config_class(architecture)().to_dict()),
        lambda: _GENERIC,
    ]
    for guess in guesses:
        config = None
        with suppress(Exception):  # a class may be missing, or have no usable defaults
            config = guess() | {"architectures": [architecture], "dtype": "bfloat16"}
        if config:
            yield config


def _filled(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config", config)
    text |= {name: value for name, value in _OFTEN_MISSING.items() if text.get(name) is None}
    return config


def _config_class(architecture: str) -> Any:
    """Transformers' class comes first, and then vLLM's own of that name."""
    import transformers
    from vllm.transformers_utils import configs

    if hasattr(transformers, architecture):
        return getattr(transformers, architecture).config_class
    return getattr(configs, architecture.partition("For")[0] + "Config")


def family_config(architecture: str) -> dict[str, Any]:
    """Return Transformers' default config for this model type, with fewer layers."""
    import transformers  # slow to import

    if architecture in _KNOWN:
        return copy.deepcopy(_KNOWN[architecture])
    kind = getattr(transformers, architecture).config_class
    config = kind().to_dict() | {"architectures": [architecture], "dtype": "bfloat16"}
    text = config.get("text_config", config)
    text["num_hidden_layers"] = 4
    by_layer = {name: v for name, v in text.items() if "layer" in name or name == "indexer_types"}
    text |= {name: v[:4] for name, v in by_layer.items() if isinstance(v, list)}
    if (
        "Gemma4" in architecture and "Conditional" in architecture
    ):  # as the larger ones are published
        text["use_bidirectional_attention"] = "vision"
        text["layer_types"][3] = "full_attention"
        text["per_layer_config"] = {"3": next(iter(text["per_layer_config"].values()))}
        config["vision_config"] = transformers.Gemma4VisionConfig(num_hidden_layers=1).to_dict()
    if "Granite" in architecture:
        text["layer_types"][3] = "full_attention"
    if "Lfm2" in architecture:
        text |= {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 2560, "block_dim": 2560}
    if "Qwen4Exp" in architecture:
        text |= {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "head_dim": 128,
        }
        text |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "silu"}
    if "MiniMaxM3" in architecture:
        text["layer_types"][3] = "minimax_m3_sparse"
    if "Lite" in architecture:  # as it is published
        text |= {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    glm = {"num_nextn_predict_layers": 1, "head_dim": 128}
    return config | (glm if architecture == "Glm4MoeForCausalLM" else {})
