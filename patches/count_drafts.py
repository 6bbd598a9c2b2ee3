"""An experiment may count each request's drafts for vLLM's metrics, with fewer launches."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        draft_tokens = self.req_states.draft_tokens[input_batch.idx_mapping]\n",
    where="before",
    insert="""\
if counts := graft_hooks.count_drafts(self, input_batch):
    return counts
""",
)
