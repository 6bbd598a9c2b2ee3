"""The control file and experiments join the process that schedules the steps."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="        # Mamba managers already account for their speculative state blocks.\n",
    where="before",
    insert="graft_hooks.join_scheduler(self)",
)
