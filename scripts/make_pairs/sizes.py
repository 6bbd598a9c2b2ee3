"""This module holds the two sizes of pair: their shapes, their text and their training."""

from dataclasses import dataclass

from .corpus import END, MASK
from .layers import Config


@dataclass(frozen=True)
class Size:
    dense: Config
    moe: Config  # the changes to `dense`
    dflash: Config  # likewise
    packages: tuple[str, ...]  # whose source is the text. With none, it is the standard library.
    window: int  # tokens
    batch: int
    learning_rate: float
    target_steps: int
    drafter_steps: int
    blocks: int  # that the drafter learns in each window
    samples: int  # windows that the target writes for the drafter, at each temperature

    @property
    def targets(self) -> dict[str, Config]:
        return {"dense": self.dense, "moe": self.dense | self.moe}

    @property
    def drafter(self) -> Config:
        return self.dense | self.dflash


# The tests' pairs have 90,000 parameters, and train in minutes on one core.
TINY = Size(
    dense={
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 256,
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
    },
    moe={
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    dflash={
        "architectures": ["DFlashDraftModel"],
        "intermediate_size": 64,
        "tie_word_embeddings": False,
        "block_size": 16,
        "num_target_layers": 2,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
    },
    packages=(),
    window=160,  # enough for a prompt, its output and one more block
    batch=8,
    learning_rate=8e-3,
    target_steps=2000,
    drafter_steps=1500,
    blocks=8,
    samples=384,
)

# The benchmarks' pairs have 2.9M parameters. Their text leaves out the standard library, from
# which the serving benchmark takes its prompts.
SMALL = Size(
    dense=TINY.dense
    | {
        "vocab_size": 2048,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 4096,
    },
    moe=TINY.moe | {"num_local_experts": 8, "moe_intermediate_size": 64},
    dflash=TINY.dflash
    | {
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_target_layers": 4,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1, 2]},
    },
    packages=("networkx", "numpy", "scipy", "torch"),
    window=512,
    batch=32,
    learning_rate=2e-3,
    target_steps=4000,
    drafter_steps=3000,
    blocks=16,
    samples=1024,
)
