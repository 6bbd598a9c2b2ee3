"""Experiments may send figures to the scheduler, with a step's output."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        pending_aux_output = None\n",
    where="before",
    insert="model_runner_output = graft_hooks.report_step(self, model_runner_output)",
)
