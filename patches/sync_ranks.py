"""Experiments agree across a MoE's data-parallel ranks, where vLLM does."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/engine/core.py",
    anchor="        has_unfinished, pause_consensus, scheduler_states = (\n",
    where="before",
    insert="graft_hooks.sync_ranks(self)",
)
