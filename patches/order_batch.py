"""An experiment may put a batch's requests in another order."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        numtoks_iter = map(num_tokens_per_req.__getitem__, req_ids)\n",
    where="before",
    insert="req_ids = graft_hooks.order_batch(self, scheduler_output, req_ids)",
)
