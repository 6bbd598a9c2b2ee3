"""An experiment may compute Kimi's MLA, which also writes the cache."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/kimi_k3/nvidia/mla.py",
    anchor="        num_actual_toks = attn_metadata.num_actual_tokens\n",
    where="before",
    insert="""\
if graft_hooks.attend(self, positions, q, kv_c_normed, k_pe, attn_metadata, attn_out):
    return
""",
)
