"""An experiment may compute a layer's attention in place of the backend."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/attention/attention.py",
    anchor="    attn_metadata, self, kv_cache, _ = get_attention_context(layer_name)\n",
    where="after",
    insert="if graft_hooks.attend(self, query, key, value, attn_metadata, output):\n    return",
)
