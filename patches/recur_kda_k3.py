"""An experiment may compute a KDA layer of Kimi K3, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/kimi_k3/nvidia/kda.py",
    anchor="        assert isinstance(attn_metadata_narrowed, KimiK3KDAMetadata)\n",
    where="before",
    insert="""\
if graft_hooks.recur(self, mixed_qkv, g1[0], beta[0], g2, core_attn_out[0]):
    return
""",
)
