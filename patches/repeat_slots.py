"""A batch from `repeat_inputs` has its block tables and KV slots already."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        # Block tables: num_kv_cache_groups x [num_reqs_padded, max_num_blocks].\n",
    where="before",
    insert="""\
if repeated := graft_hooks.repeat_slots(self):
    return repeated
""",
)
