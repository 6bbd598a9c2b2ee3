"""The statistics that go from the scheduler to /metrics get a field for graft's counts."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/metrics/stats.py",
    anchor="    perf_stats: PerfStats | None = None\n",
    where="after",
    insert="graft_counts: graft_hooks.Counts | None = None",
)
