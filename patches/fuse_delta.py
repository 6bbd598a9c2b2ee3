"""Gated DeltaNet's fused route for drafts needs a state for each draft, which may be left out."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py",
    anchor="""\
        self.enable_fused_gdn_spec_decode = (
            self.gdn_decode_kernel == "cuda" and self.speculative_config is not None
        )
""",
    where="after",
    insert="self.enable_fused_gdn_spec_decode &= graft_hooks.draft_states(vllm_config)",
)
