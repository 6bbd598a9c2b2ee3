"""graft may stand in for DeepSelect, which DeepSeek-V4.1 calls itself on Blackwell."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/indexer_topk.py",
    anchor="    torch.ops.deep_select.topk(\n",
    where="before",
    insert="""\
if end is not None and graft_hooks.topk_prefill(None, input, None, end, output_idx, topk):
    return output_idx
""",
)
