"""A drafter with a window never reads the start of a long prompt, so it need not take that in.

Mirrors vllm.v1.core.single_type_kv_cache_manager.DFlashSlidingWindowManager.reachable_block_mask
"""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager


class UnreadChunks:
    def __init__(self, scheduler: Scheduler) -> None:
        self.requests, coordinator = scheduler.requests, scheduler.kv_cache_manager.coordinator
        reaches = [
            max(each.tail_tokens, each.num_retained_tokens) + 2 * each.block_size
            for each in coordinator.single_type_managers
            if isinstance(each, DFlashSlidingWindowManager)
        ]
        # With no interval, the prefix cache keeps the drafter's blocks at every chunk's end.
        self.reach = None if coordinator.retention_interval is None else max(reaches, default=None)

    def are_all(self, step: SchedulerOutput) -> bool:
        """No draft reads the step's tokens, and the prefix cache keeps no drafter's KV of them.

        It keeps the window before a prompt's end, and before the end of a prefix that is shared.
        """
        if self.reach is None or not step.skip_drafts:
            return False
        for name, tokens in step.num_scheduled_tokens.items():
            request = self.requests[name]
            start, shared = request.num_computed_tokens, request.shared_prefix_boundary
            end = shared if shared and shared > start else request.num_prompt_tokens
            if start + tokens + self.reach > min(end, request.num_prompt_tokens):
                return False
        return True
