"""Experiments act before a pipeline's stage takes in the samples of an earlier step."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            self.update_pp_decode_requests(has_forward)\n",
    where="before",
    insert="graft_hooks.before_receive(self, scheduler_output)",
)
