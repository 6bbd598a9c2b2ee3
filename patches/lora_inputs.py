"""An experiment that shares out a step's rows says which of them each LoRA adapter has."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="                self._set_active_loras(*lora_inputs)\n",
    where="before",
    insert="lora_inputs = graft_hooks.lora_inputs(self, input_batch, lora_inputs)",
)
