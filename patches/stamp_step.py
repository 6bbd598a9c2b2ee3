"""The control file's settings and experiments' notes go to every rank, with their step."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="        scheduler_output.kv_connector_block_state = None\n",
    where="after",
    insert="graft_hooks.stamp_step(self, scheduler_output)",
)
