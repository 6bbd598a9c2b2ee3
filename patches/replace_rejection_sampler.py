"""An experiment may replace the sampler that verifies drafts."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            self.prompt_logprobs_worker = PromptLogprobsWorker(\n",
    where="before",
    insert="""\
self.rejection_sampler = graft_hooks.replace(
    self, "rejection_sampler", self.rejection_sampler
)
""",
)
