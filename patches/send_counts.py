"""The experiments' counts go along with the scheduler's statistics."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="            eco.scheduler_stats = stats\n",
    where="before",
    insert="graft_hooks.send_counts(self, stats)",
)
