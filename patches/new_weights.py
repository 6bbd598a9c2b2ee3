"""Experiments learn that the target's weights have been replaced, as in reinforcement learning."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        # Called whenever the target's weights are replaced (reload, weight\n",
    where="before",
    insert="graft_hooks.new_weights(self)",
)
