"""Show experiments each accepted request, in the process that serves /metrics."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/engine/input_processor.py",
    anchor="        return EngineCoreRequest(\n",
    where="before",
    insert="graft_hooks.admit(self.vllm_config, sampling_params)",
)
