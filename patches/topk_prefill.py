"""graft may pick a prefill's keys for sparse attention, whatever the backend setting."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/indexer_topk.py",
    anchor="""\
        backend = self.resolve_prefill_backend(logits, topk_tokens, row_starts)
""",
    where="before",
    insert="""\
if graft_hooks.topk_prefill(self, logits, row_starts, row_ends, topk_indices, topk_tokens):
    return
""",
)
