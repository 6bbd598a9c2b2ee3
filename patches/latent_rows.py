"""An experiment may cap the rows for which the Triton MLA backend reserves its workspace."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/attention/backends/mla/triton_mla.py",
    anchor="    max_kv_len = vllm_config.model_config.max_model_len\n",
    where="before",
    insert="max_decode_rows = graft_hooks.latent_rows(vllm_config, max_decode_rows)",
)
