"""Tiny random models of the families whose layers are like no other's."""

import functools
import json
import shutil

import transformers
from safetensors.torch import load_file, save_file

from graft import emulator
from tests.hybrid_models import HEAD
from tests.latent_models import INDEXER, LATENT, LatentModels
from tests.models import SHAPE

CHUNK = 16  # the smallest KV block
POOL = 4
WEIGHTS = "model.safetensors"
KDA = {"num_hidden_layers": 3, "linear_head_dim": HEAD, "linear_num_heads": 2}


class FamilyModels(LatentModels):
    @functools.cached_property
    def llama4(self):
        layers = {"no_rope_layers": [1, 0], "attention_chunk_size": CHUNK, "floor_scale": 4}
        count = 4 if emulator.requested() else 1  # in 16 bits, rounding can pick another expert
        experts = {"num_local_experts": count, "moe_layers": [1], "interleave_moe_layer_step": 2}
        config = transformers.Llama4TextConfig(
            **SHAPE, **layers, **experts, intermediate_size_mlp=64
        )
        path = self._save("llama4", config)
        transformers.GenerationConfig(attn_temperature_tuning=True).save_pretrained(path)
        return path

    @functools.cached_property
    def mimo(self):
        """Its values are narrow. vLLM reads the published names, and Transformers others."""
        keys, values = (48, 32) if emulator.requested() else (192, 128)
        shape = SHAPE | {"head_dim": keys, "v_head_dim": values, "sliding_window": 5}
        layers = {"layer_types": ["full_attention", "sliding_attention"]}
        layers["mlp_layer_types"] = ["dense", "dense"]
        rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1.0}
        layers["rope_parameters"] = {name: dict(rope) for name in layers["layer_types"]}
        published = {
            "hybrid_layer_pattern": [0, 1],
            "moe_layer_freq": [0, 0],
            "layernorm_epsilon": 1e-5,
            "add_swa_attention_sink_bias": True,
            "sliding_window_size": 5,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_head_dim": keys,
            "swa_v_head_dim": values,
        }
        config = transformers.MiMoV2FlashConfig(**shape, **layers, **published)
        return self._save("mimo", config, noise=0.01)

    @functools.cached_property
    def glm_flash_with_mtp(self):
        """GLM-5.3-Flash. Only the target's weights are saved."""
        layers = {
            "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "index_kpool": POOL,
            "qk_rope_head_dim": 0,
            "hc_sinkhorn_iters": 3,
        }
        published = {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
        vision = {"depth": 1, "hidden_size": 32, "out_hidden_size": 64, "num_heads": 2}
        vision |= {"intermediate_size": 32, "projection_intermediate_size": 32}
        text = LATENT | INDEXER | KDA | layers | published
        config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
        kind = transformers.AutoModelForImageTextToText
        return self._save("glm-flash", config, noise=0.05, kind=kind)

    @functools.cached_property
    def kimi_linear(self):
        layers = {"kda_layers": [1, 3], "full_attn_layers": [2], "short_conv_kernel_size": 4}
        layers |= {"head_dim": HEAD, "num_heads": 2}
        count = 4 if emulator.requested() else 2  # in 16 bits, rounding can pick another expert
        experts = {"num_experts": count, "num_experts_per_token": 2, "num_nextn_predict_layers": 0}
        experts |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"] * 3}
        shape = LATENT | KDA | experts | {"q_lora_rank": None, "mla_use_nope": True}
        if emulator.requested():  # so that a drafter's pages are a multiple of the target's
            shape["kv_lora_rank"] = 48
        config = transformers.KimiLinearConfig(**shape, linear_attn_config=layers)
        return self._save("kimi-linear", config, noise=0.05)

    @functools.cached_property
    def kimi_k3(self):
        """Kimi Linear with K3's KDA layer: a bounded decay, and an output gate of full rank."""
        path = shutil.copytree(self.kimi_linear, self.folder / "kimi-k3")
        config, weights = json.loads((path / "config.json").read_text()), load_file(path / WEIGHTS)
        config["linear_attn_config"] |= {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
        for name in [name for name in weights if "g_a_proj" in name]:
            product = weights.pop(name.replace("g_a_", "g_b_")) @ weights.pop(name)
            weights[name.replace("g_a_", "g_")] = product
        save_file(weights, path / WEIGHTS)
        (path / "config.json").write_text(json.dumps(config))
        return str(path)
