"""An experiment may compute a KDA layer of GLM-5.3-Flash, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/glm5next/common/kda.py",
    anchor="        assert isinstance(attn_metadata_narrowed, GDNAttentionMetadata)\n",
    where="before",
    insert="""\
if graft_hooks.recur(self, qkv_proj_states, g1[0], beta[0], g2, core_attn_out[0]):
    return
""",
)
