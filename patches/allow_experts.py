"""Where the user named no MoE backend, experiments may pass over those that they cannot use."""

from graft.patcher import Patch

PATCH = Patch(
    file="model_executor/layers/fused_moe/oracle/base.py",
    anchor="            if supported:\n",
    where="before",
    insert="""\
supported, reason = graft_hooks.allow_experts(
    self.moe_config.moe_backend, kernel_cls, supported, reason
)
""",
)
