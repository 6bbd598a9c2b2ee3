"""Tiny random models with MLA. Each has an MTP head, but only the target's weights are saved."""

import functools

import transformers

from graft import emulator
from tests.hybrid_models import HybridModels
from tests.models import SHAPE

LATENT = {name: value for name, value in SHAPE.items() if name != "head_dim"} | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}
SELECTED = 128  # the fewest that vLLM takes
INDEXER = {"index_topk": SELECTED, "index_n_heads": 2, "index_head_dim": 128}
if not emulator.requested():  # the only sizes that vLLM's kernels take
    LATENT |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    LATENT |= {"v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16}
    INDEXER |= {"index_n_heads": 32}


class LatentModels(HybridModels):
    @functools.cached_property
    def latent_with_mtp(self):
        return self._save("latent", transformers.DeepseekV3Config(**LATENT))

    @functools.cached_property
    def deep_latent(self):
        """vLLM gives a drafter the input of these models' layers, so DFlash needs one more."""
        shape = LATENT | {"num_hidden_layers": 3}
        return self._save("deep-latent", transformers.DeepseekV3Config(**shape))

    @functools.cached_property
    def glm_lite(self):
        return self._save("glm-lite", transformers.Glm4MoeLiteConfig(**LATENT))

    @functools.cached_property
    def sparse_with_mtp(self):
        return self._save("sparse", transformers.DeepseekV32Config(**LATENT, **INDEXER))

    @functools.cached_property
    def deep_sparse(self):
        shape = LATENT | INDEXER | {"num_hidden_layers": 3}
        return self._save("deep-sparse", transformers.DeepseekV32Config(**shape))

    @functools.cached_property
    def reusing_with_mtp(self):
        """The second layer reuses the first's selection, and the head that of its first pass."""
        reuse = {"indexer_types": ["full", "shared"], "index_share_for_mtp_iteration": True}
        return self._save("reusing", transformers.GlmMoeDsaConfig(**LATENT, **INDEXER, **reuse))
