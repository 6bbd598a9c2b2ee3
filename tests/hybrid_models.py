"""Tiny random models with recurrent layers."""

import functools

import transformers

from graft import emulator
from tests.models import SHAPE, Models

HEAD = 16 if emulator.requested() else 128  # which vLLM's prefill kernels for the GPU need
# Two KV groups of recurrent layers, since each group is as large as the attention layers' is.
DELTA = SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": HEAD,
    "linear_value_head_dim": HEAD,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 64}
WIDE = {"intermediate_size": 128}


class HybridModels(Models):
    @functools.cached_property
    def qwen3_5_with_mtp(self):
        """Only the target's weights are saved."""
        config = transformers.Qwen3_5TextConfig(**DELTA, mtp_num_hidden_layers=1)
        return self._save("qwen3-5", config)

    @functools.cached_property
    def seeing_with_mtp(self):
        """Qwen3.5 as it is published: with a vision tower, and M-RoPE."""
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
        text = DELTA | {"rope_parameters": rope, "mtp_num_hidden_layers": 1}
        vision = {"depth": 1, "hidden_size": 32, "out_hidden_size": 64, "num_heads": 1}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
        path = self._save("seeing", config, kind=transformers.AutoModelForImageTextToText)
        sizes = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 4096}}
        transformers.Qwen2VLImageProcessor(**sizes).save_pretrained(path)
        transformers.Qwen3VLVideoProcessor(**sizes).save_pretrained(path)
        return path

    @functools.cached_property
    def qwen3_5_moe(self):
        return self._save("qwen3-5-moe", transformers.Qwen3_5MoeTextConfig(**DELTA, **EXPERTS))

    @functools.cached_property
    def qwen3_next(self):
        shape = DELTA | EXPERTS | {"linear_num_key_heads": 1}
        return self._save("qwen3-next", transformers.Qwen3NextConfig(**shape))

    @functools.cached_property
    def qwen3_next_unrouted(self):
        """Every token takes all experts, so rounding cannot send it to another."""
        shape = DELTA | EXPERTS | {"linear_num_key_heads": 1, "num_experts": 2}
        return self._save("qwen3-next-unrouted", transformers.Qwen3NextConfig(**shape))

    @functools.cached_property
    def olmo_hybrid(self):
        config = transformers.OlmoHybridConfig(**DELTA | {"head_dim": 16})
        return self._save("olmo-hybrid", config, save_original_format=False)

    @functools.cached_property
    def falcon_h1(self):
        """Each layer has attention and Mamba-2 side by side."""
        return self._save(
            "falcon-h1", transformers.FalconH1Config(**SHAPE, **MAMBA, mamba_d_ssm=128)
        )

    @functools.cached_property
    def mamba2(self):
        """No attention at all."""
        heads = {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 2, "chunk_size": 64}
        return self._save("mamba2", transformers.Mamba2Config(**SHAPE | heads | WIDE))

    @functools.cached_property
    def nemotron_h(self):
        mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
        shape = {name: value for name, value in SHAPE.items() if name != "num_hidden_layers"}
        layers = {"hybrid_override_pattern": "M*M-", "chunk_size": 64}
        return self._save("nemotron-h", transformers.NemotronHConfig(**shape, **mamba, **layers))

    @functools.cached_property
    def granite4(self):
        layers = {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "head_dim": 16}
        config = transformers.GraniteMoeHybridConfig(**SHAPE | layers, **MAMBA)
        return self._save("granite4", config)

    @functools.cached_property
    def lfm2(self):
        layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        widths = {"head_dim": 16, "conv_dim": 64, "block_dim": 64}
        tied = {"tie_word_embeddings": True}  # as vLLM always takes them
        return self._save("lfm2", transformers.Lfm2Config(**SHAPE | layers | widths | tied))
