"""The models' shapes, and their folders as vLLM loads them."""

import json
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file, save_file

from .corpus import END, MASK, VOCABULARY
from .drafter import Drafter
from .layers import Config
from .target import Target

Model = TypeVar("Model", Target, Drafter)

DENSE: Config = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": END,
    "eos_token_id": END,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": True,
}
MOE = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
DFLASH = DENSE | {
    "architectures": ["DFlashDraftModel"],
    "intermediate_size": 64,
    "tie_word_embeddings": False,
    "block_size": 16,
    "num_target_layers": 2,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
}
TARGETS = {"dense": DENSE, "moe": MOE}


def save(model: Target | Drafter, folder: Path) -> None:
    prefix = "model." if isinstance(model, Target) else ""
    weights = {prefix + name: weight.bfloat16() for name, weight in model.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config, indent=2) + "\n")


def load(kind: type[Model], folder: Path) -> Model:
    """In float32, and frozen."""
    model = kind(json.loads((folder / "config.json").read_text()))
    weights = load_file(folder / "model.safetensors")
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights.items()})
    return model.requires_grad_(False)
