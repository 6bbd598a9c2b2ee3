"""graft may pick the blocks of Qwen's sparse attention, which has its own choice of kernels."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/qwen4_exp/nvidia/ops/qsa_indexer.py",
    anchor="    if use_gvr2_topk(topk_backend, block_topk, logits.shape[1]):\n",
    where="before",
    insert="""\
if graft_hooks.topk_prefill(None, logits, None, visible_blocks, block_indices, block_topk):
    return
""",
)
