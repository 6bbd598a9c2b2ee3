"""Experiments get a real batch once its KV slots are fixed, and before its positions are read."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="            block_tables, slot_mappings = self.prepare_attn(input_batch)\n",
    where="after",
    insert="graft_hooks.before_forward(self, scheduler_output, input_batch, slot_mappings)",
)
