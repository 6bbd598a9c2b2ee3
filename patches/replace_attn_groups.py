"""An experiment may replace the target's groups of layers, which hold the metadata builders."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        additional_attn_cg_support = self.model_state.get_additional_cg_support()\n",
    where="before",
    insert='self.attn_groups = graft_hooks.replace(self, "attn_groups", self.attn_groups)',
)
