"""Configs of real models' shapes, for runs on random weights."""

import json
from pathlib import Path
from typing import Any

QWEN3_8B: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}

QWEN3_8B_DFLASH = QWEN3_8B | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "num_target_layers": 36,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
}

QWEN3_8B_EAGLE3 = QWEN3_8B | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
    "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
}

QWEN3_5_9B = QWEN3_8B | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",  # whose defaults give the recurrent layers
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
}

QWEN3_5_9B_DFLASH = QWEN3_8B_DFLASH | {
    "vocab_size": 248320,
    "num_target_layers": 32,
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 8, 15, 22, 29]},
}

NEMOTRON_H_8B = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",  # whose defaults give the layers' sizes
    "dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
}

NEMOTRON_H_8B_DFLASH = QWEN3_8B_DFLASH | {
    "vocab_size": 131072,
    "num_target_layers": 52,
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 13, 25, 37, 49]},
}

# The two layers of a small Gemma-4 whose KV its assistant reads.
GEMMA4_STUB: dict[str, Any] = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}

GEMMA4_ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "dtype": "bfloat16",
    "backbone_hidden_size": 1536,
    "use_ordered_embeddings": True,
    "num_centroids": 2048,
    "centroid_intermediate_top_k": 32,
    "text_config": GEMMA4_STUB
    | {
        "hidden_size": 256,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 4,
    },
}

QWEN3_30B_A3B = QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

QWEN3_30B_A3B_DFLASH = QWEN3_8B_DFLASH | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "num_target_layers": 48,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 12, 23, 34, 45]},
}

# DeepSeek-V3.2's attention and indexer, in four layers with a few small experts.
SPARSE_MLA = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_size": 7168,
    "num_hidden_layers": 4,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "intermediate_size": 2048,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 512,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
}

# What one of eight ranks holds of eight of its layers, with expert parallelism.
DEEPSEEK_V32_RANK = SPARSE_MLA | {
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 2304,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 32,
    "num_experts_per_tok": 1,
}

# DeepSeek-V2-Lite's layers, with half of its experts.
DEEPSEEK_V2_LITE = {name: each for name, each in SPARSE_MLA.items() if "index" not in name} | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 2048,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 32,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
}

DEEPSEEK_V32_DFLASH = QWEN3_8B_DFLASH | {
    "vocab_size": 32000,
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "num_hidden_layers": 1,
    "num_target_layers": 8,
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 5]},
}


# GLM-5.3-Flash on one of 4 GPUs, with 8 layers of its 45 and 16 experts of its 288.
GLM_5_3_FLASH_RANK = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "dtype": "bfloat16",
    "vision_config": {"depth": 1},
    "text_config": {
        "vocab_size": 32000,
        "pad_token_id": None,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "linear_num_heads": 16,
        "intermediate_size": 3072,
        "moe_intermediate_size": 512,
        "n_routed_experts": 16,
        "index_kpool": 4,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
    },
}


def write_config(folder: Path, config: dict[str, Any]) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
