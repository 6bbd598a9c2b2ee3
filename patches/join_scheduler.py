"""The control file and experiments join the process that schedules the steps."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="        self.dynamic_sd_lookup: list[int] | None = None\n",
    where="after",
    insert="graft_hooks.join_scheduler(self)",
)
