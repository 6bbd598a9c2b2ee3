"""An experiment may keep a one-token prefill from being padded to a decode step's size."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="                        padded_num_tokens = 1 + self.num_spec_tokens\n",
    where="after",
    insert="""\
if not graft_hooks.may_pad(self, request.sampling_params):
    padded_num_tokens = self.max_model_len  # which never fits, so nothing is padded
""",
)
