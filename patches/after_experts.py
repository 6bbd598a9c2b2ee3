"""An experiment may change what a MoE layer's routed experts have computed."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/fused_moe/runner/moe_runner.py",
    anchor="""\
        if shared_experts_overlapping:
            assert self._shared_experts is not None
            self._shared_experts.wait()
""",
    where="before",
    insert="graft_hooks.after_experts(self, fused_out)",
)
