"""An experiment may decide which keys a decode step's rows select in sparse attention."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/sparse_attn_indexer.py",
    anchor="        topk_indices = topk_indices_buffer[:num_padded_tokens, :topk_tokens]\n",
    where="after",
    insert="""\
if graft_hooks.select_keys(
    forward_context.no_compile_layers[k_cache_prefix],
    get_indexer_topk(topk_backend),
    logits,
    seq_lens,
    topk_indices,
):
    return topk_indices_buffer
""",
)
