"""An experiment may replace the object that copies the drafts to the scheduler."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        self.draft_tokens_handler = DraftTokensHandler(self.device)\n",
    where="after",
    insert="""\
self.draft_tokens_handler = graft_hooks.replace(
    self, "draft_tokens_handler", self.draft_tokens_handler
)
""",
)
