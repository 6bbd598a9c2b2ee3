"""Tiny random models of the families whose layers are like no other's."""

import functools

import transformers

from tests.latent_models import LatentModels
from tests.models import SHAPE

CHUNK = 16  # the smallest KV block


class FamilyModels(LatentModels):
    @functools.cached_property
    def llama4(self):
        layers = {"no_rope_layers": [1, 0], "attention_chunk_size": CHUNK, "floor_scale": 4}
        experts = {"num_local_experts": 4, "moe_layers": [1], "interleave_moe_layer_step": 2}
        config = transformers.Llama4TextConfig(
            **SHAPE, **layers, **experts, intermediate_size_mlp=64
        )
        path = self._save("llama4", config)
        transformers.GenerationConfig(attn_temperature_tuning=True).save_pretrained(path)
        return path

    @functools.cached_property
    def mimo(self):
        """Keys of 48 and values of 32. vLLM reads the published names, and Transformers others."""
        shape = SHAPE | {"head_dim": 48, "v_head_dim": 32, "sliding_window": 5}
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
            "swa_head_dim": 48,
            "swa_v_head_dim": 32,
        }
        config = transformers.MiMoV2FlashConfig(**shape, **layers, **published)
        return self._save("mimo", config, noise=0.01)
