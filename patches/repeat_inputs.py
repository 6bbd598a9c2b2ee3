"""A batch that is like the last one may get its inputs with less work."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="        num_tokens = batch_req_state.num_tokens\n",
    where="before",
    insert="""\
if repeated := graft_hooks.repeat_inputs(self, batch_req_state, batch_desc):
    return repeated
""",
)
