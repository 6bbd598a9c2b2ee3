"""A model may decide in Python what an image's rows need, and a CUDA graph would fix that.

So a step with such rows gets no shared graph. The same goes for audio and video.
"""

from vllm.v1.core.sched.output import SchedulerOutput


class MediaRows:
    def __init__(self) -> None:
        self.ends: dict[str, int] = {}  # of each request's last media, until that is computed

    def are_in(self, step: SchedulerOutput) -> bool:
        """Every step must be shown here once. Rows that only lead up to media count too."""
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.ends.pop(name, None)
        for new in step.scheduled_new_reqs:
            places = (each.mm_position for each in new.mm_features)
            if end := max((place.offset + place.length for place in places), default=0):
                self.ends[new.req_id] = end
        if not self.ends:
            return False
        old = step.scheduled_cached_reqs
        computed = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        self.ends = {name: end for name, end in self.ends.items() if computed.get(name, 0) < end}
        return not computed.keys().isdisjoint(self.ends)
