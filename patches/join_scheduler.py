"""Let the control file be watched in the process that schedules the steps."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="        self.can_skip_drafts = self.num_lookahead_tokens > 0\n",
    where="after",
    insert="graft_hooks.join_scheduler(self)",
)
