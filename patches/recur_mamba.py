"""An experiment may compute a Mamba-2 layer, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/mamba_mixer2.py",
    anchor="""\
        if len(self.in_proj_groups) == 1:
            # The fused in_proj output still holds the gate (z) up front.
""",
    where="before",
    insert="if graft_hooks.recur(self, projected_states, output):\n    return",
)
