"""Experiments may add to the drafts that a pipeline's last stage sends to the others."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="                self.pp_handler.broadcast_drafts(draft_tokens)\n",
    where="before",
    insert="draft_tokens = graft_hooks.send_drafts(self, input_batch, draft_tokens)",
)
