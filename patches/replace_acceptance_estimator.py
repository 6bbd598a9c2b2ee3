"""An experiment may give a drafter an acceptance estimator."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/spec_decode/speculator.py",
    anchor="        self.acceptance_estimator: OnlineAcceptanceEstimator | None = None\n",
    where="after",
    insert="""\
self.acceptance_estimator = graft_hooks.replace(
    self, "acceptance_estimator", self.acceptance_estimator
)
""",
)
