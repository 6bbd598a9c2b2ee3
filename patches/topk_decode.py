"""graft may pick a decode step's keys for sparse attention, whatever the backend setting."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/indexer_topk.py",
    anchor="        backend = self.resolve_backend(logits, topk_tokens, logits.shape[0])\n",
    where="before",
    insert="""\
if graft_hooks.topk_decode(self, logits, seq_lens, next_n, topk_indices, topk_tokens):
    return
""",
)
