"""An experiment may share one step's rows among its requests, as adaptive verification does."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
        adaptive_verification = self.adaptive_verification if draft_tokens else None
""",
    where="after",
    insert="adaptive_verification = graft_hooks.share_rows(self, adaptive_verification)",
)
