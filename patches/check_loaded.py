"""Experiments check a loaded target whose loader has bypassed the check_model patch."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            log_layer_backends(self.model, self.vllm_config.model_config)\n",
    where="before",
    insert="graft_hooks.check_loaded(self.vllm_config, self.model)",
)
