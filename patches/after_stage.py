"""Experiments learn that an earlier stage of a pipeline has run its layers."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            all_decode_next = self.pp_handler.receive(\n",
    where="before",
    insert="graft_hooks.after_stage(self, input_batch)",
)
