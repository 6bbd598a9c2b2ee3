"""A model may decide in Python what an image's rows need, and a CUDA graph would fix that.

So a step with such rows gets no shared graph. The same goes for audio and video.
"""

from vllm.v1.core.sched.output import SchedulerOutput


class MediaRows:
    def __init__(self) -> None:
        self.ends: dict[str, int] = {}  # of each request's last media

    def are_in(self, step: SchedulerOutput) -> bool:
        """Every step must be shown here once. Rows that only lead up to media count too."""
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.ends.pop(name, None)
        for new in step.scheduled_new_reqs:
            places = (each.mm_position for each in new.mm_features)
            if end := max((place.offset + place.length for place in places), default=0):
                self.ends[new.req_id] = end
        # A failed load of KV may set a request back, so an end is kept until its request is gone.
        computed = computed_tokens(step) if self.ends else {}
        return any(computed.get(name, end) < end for name, end in self.ends.items())


def computed_tokens(step: SchedulerOutput) -> dict[str, int]:
    """Each of the step's requests has this many tokens before its rows."""
    old = step.scheduled_cached_reqs
    new = {each.req_id: each.num_computed_tokens for each in step.scheduled_new_reqs}
    return dict(zip(old.req_ids, old.num_computed_tokens, strict=True)) | new
