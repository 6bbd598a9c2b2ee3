"""graft may pick MiniMax-M3's blocks in place of Blackwell's kernel."""

from graft.patcher import Patch

PATCH = Patch(
    file="models/minimax_m3/nvidia/indexer_msa.py",
    anchor="        from vllm.third_party.fmha_sm100.api import sparse_topk_select\n",
    where="before",
    insert="""\
if graft_hooks.topk_blocks(
    unified_scores, md.topk_num_valid_pages, self.init_blocks, self.local_blocks, buf[:num_tokens]
):
    return None, None
""",
)
