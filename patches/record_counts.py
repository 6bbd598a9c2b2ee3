"""A step's counts are added to graft's metrics."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/metrics/loggers.py",
    anchor="        for stat_logger in self.stat_loggers:\n            stat_logger.record(\n",
    where="before",
    insert="graft_hooks.record_counts(scheduler_stats)",
)
