"""An experiment may choose how many tokens each step drafts."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="""\
        scheduler_output = SchedulerOutput(
            scheduled_new_reqs=new_reqs_data,
""",
    where="before",
    insert="""\
num_spec_tokens_to_schedule = graft_hooks.num_drafts(
    self, len(num_scheduled_tokens), num_spec_tokens_to_schedule
)
""",
)
