"""Experiments see each finished step, in the process that schedules the steps."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="        sampled_token_ids = model_runner_output.sampled_token_ids\n",
    where="before",
    insert="graft_hooks.see_result(self, scheduler_output, model_runner_output)",
)
