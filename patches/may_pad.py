"""Let an experiment keep a one-token prefill from being padded to a decode step's size."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="                            pad_spec_decode = True\n",
    where="after",
    insert="""\
if not graft_hooks.may_pad(self, request.sampling_params):
    num_new_tokens, pad_spec_decode = 1, False
""",
)
