"""graft may pick MiniMax-M3's blocks in place of FlashInfer."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/minimax_m3/nvidia/indexer_flashinfer.py",
    anchor="        msa_topk_select(\n",
    where="before",
    insert="""\
if graft_hooks.topk_blocks(
    scores.permute(2, 0, 1), md.num_valid_pages, force_begin, force_end, buf[:num_tokens]
):
    return None, None
""",
)
