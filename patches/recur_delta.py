"""An experiment may compute a Gated DeltaNet layer, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py",
    anchor="""\
        assert isinstance(attn_metadata, GDNAttentionMetadata)

        if (
            (self.use_replayssm or self.enable_packed_recurrent_decode)
""",
    where="before",
    insert="if graft_hooks.recur(self, mixed_qkv, b, a, core_attn_out):\n    return",
)
