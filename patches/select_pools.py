"""An experiment may decide which keys a decode step's rows select in a pooled indexer."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/glm5next/nvidia/sparse_indexer.py",
    anchor="""\
        if defer_topk:
            assert num_rows == num_decode_tokens
""",
    where="before",
    insert="""\
if graft_hooks.select_keys(
    get_forward_context().no_compile_layers[k_cache_prefix],
    get_indexer_topk(topk_backend),
    logits,
    seq_lens,
    topk_indices_buffer,
    (q_quant, weights, k, gate_score, positions),
):
    return topk_indices_buffer
""",
)
