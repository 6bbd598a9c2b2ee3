"""Let an experiment compute a Mamba-2 layer, between its projections."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/mamba/mamba_mixer2.py",
    anchor="        hidden_states_B_C, dt = torch.split(\n",
    where="before",
    insert="if graft_hooks.recur(self, projected_states, output):\n    return",
)
