"""An experiment may compute a layer's MLA in place of the backend."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/attention/mla_attention.py",
    anchor="        quant_key = _detect_output_quant_key(\n",
    where="before",
    insert="""\
if graft_hooks.attend(self, q, k_c_normed, k_pe, attn_metadata, output):
    return output
""",
)
