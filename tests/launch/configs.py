"""Write small configs for `graft check`, with no weights."""

import transformers

from scripts.lib import shapes
from scripts.lib.default_configs import SMALL, family_config

TWO_LAYERS = {"num_hidden_layers": 2}
# vLLM reads this family's tokenizer while it builds the layers.
NO_TOKENIZER = SMALL | {"architectures": ["Step3p7FlashForCausalLM"], "model_type": "step3p7"}


def write_configs(folder, families):
    """Return each config's folder by its name. NAME-drafter is a standalone drafter."""
    reads_two = {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]}}
    configs = {
        "8b": shapes.QWEN3_8B,
        "8b-dflash": shapes.QWEN3_8B_DFLASH,
        "dense": shapes.QWEN3_8B | TWO_LAYERS,
        "delta": shapes.QWEN3_5_9B,
        "delta-dflash": shapes.QWEN3_5_9B_DFLASH,
        "mamba": shapes.NEMOTRON_H_8B,
        "mamba-dflash": shapes.NEMOTRON_H_8B_DFLASH,
        "rank": shapes.DEEPSEEK_V32_RANK,
        "rank-dflash": shapes.DEEPSEEK_V32_DFLASH,
        "moe": shapes.QWEN3_30B_A3B | TWO_LAYERS,
        "moe-dflash": shapes.QWEN3_30B_A3B_DFLASH | TWO_LAYERS | reads_two,
        "sparse": shapes.SPARSE_MLA,
        "latent": family_config("DeepseekV3ForCausalLM"),
        "gemma": shapes.GEMMA4_STUB,
        "assistant": shapes.GEMMA4_ASSISTANT,
        "eagle3": shapes.QWEN3_8B_EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        "kda": family_config("KimiLinearForCausalLM"),
        "qsa": family_config("Qwen4ExpForCausalLM"),
        "blocks": family_config("MiniMaxM3SparseForConditionalGeneration"),
        "glm-flash": shapes.GLM_5_3_FLASH_RANK,
        "narrow-values": family_config("MiMoV2FlashForCausalLM"),
        "prefix-lm": family_config("Qwen3_5ForConditionalGeneration") | {"is_mm_prefix_lm": True},
        "chunked": family_config("Llama4ForCausalLM"),
        "no-tokenizer": NO_TOKENIZER,
        "odd-heads": shapes.QWEN3_8B | {"num_attention_heads": 24, "num_key_value_heads": 6},
        "odd-experts": shapes.QWEN3_30B_A3B | TWO_LAYERS | {"moe_intermediate_size": 770},
        "candidates": shapes.DEEPSEEK_V41,
        "pooled": family_config("DeepseekV4ForCausalLM"),
    }
    spine = {"transfer_dim": 16, "message_dim": 16, "transition_top_k": 4, "block_size": 16}
    block = shapes.QWEN3_8B_DFLASH | TWO_LAYERS | reads_two
    configs["dspark"] = block | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16}
    configs["dspine"] = block | {"architectures": ["DSpineDraftModel"]}
    configs["dspine"]["dflash_config"] = block["dflash_config"] | spine
    selector = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16}
    configs["dflash2"] = block | {"architectures": ["DFlash2DraftModel"]}
    configs["dflash2"]["dflash_config"] = block["dflash_config"] | selector | {"selector_top_k": 4}
    llama = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=block["vocab_size"]).to_dict()
    configs["eagle1"] = llama | {"architectures": ["LlamaForCausalLM"]}
    configs |= {name: family_config(name) for name in families}
    for name in (*families, "dense", "moe", "latent"):
        words = {"vocab_size": configs[name].get("text_config", configs[name])["vocab_size"]}
        configs[f"{name}-drafter"] = configs["dense"] | words
    return {name: shapes.write_config(folder / name, config) for name, config in configs.items()}
