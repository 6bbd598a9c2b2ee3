"""Drafts past a request's end stay out of vLLM's count of accepted tokens."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/core/sched/scheduler.py",
    anchor="""\
                new_token_ids, stopped = self._update_request_with_output(
                    request, new_token_ids, is_stale=output_is_stale
                )
""",
    where="after",
    insert="""\
if stopped and scheduled_spec_token_ids:
    graft_hooks.count_delivered(self, request, spec_decoding_stats, num_accepted, new_token_ids)
""",
)
