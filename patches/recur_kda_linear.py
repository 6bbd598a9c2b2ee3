"""An experiment may compute a KDA layer of Kimi Linear, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/gdn/kimi_gdn_linear_attn.py",
    anchor="        assert isinstance(attn_metadata_narrowed, GDNAttentionMetadata)\n",
    where="before",
    insert="""\
if graft_hooks.recur(self, mixed_qkv, g1[0], beta[0], g2, core_attn_out[0]):
    return
""",
)
