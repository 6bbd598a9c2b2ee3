"""Experiments may run requests of their own, before the engine takes any from a user."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/engine/core.py",
    anchor="        # Mark the startup heap as static so that it's ignored by GC.\n",
    where="before",
    insert="graft_hooks.start_engine(self)",
)
