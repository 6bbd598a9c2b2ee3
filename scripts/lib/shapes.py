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
# Four layers each, with 16 small experts. Attention and the indexers have their published shapes.
_YARN = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
_DEEPSEEK = {
    "dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 65536,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN | {"original_max_position_embeddings": 4096},
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 0,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
    "num_hidden_layers": 4,
    "tie_word_embeddings": False,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
DEEPSEEK_V4 = _DEEPSEEK | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "quantization_config": _FP8 | {"weight_block_size": [128, 128]},
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "compress_ratios": [0, 4, 128, 4],
}
DEEPSEEK_V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "quantization_config": _FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
    "text_config": _DEEPSEEK
    | {
        "hidden_size": 5120,
        "q_lora_rank": 1280,
        "index_n_heads": 32,
        "compress_ratios": [0, 2, 1, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "engram_layer_ids": [],
    },
}


def write_config(folder: Path, config: dict[str, Any]) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
