"""Experiments see a step before it clears, copies or fills any KV block."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            self.update_requests(scheduler_output)\n",
    where="before",
    insert="graft_hooks.begin_step(self, scheduler_output)",
)
