"""A drafter with a sliding window must not cost the next turn its hit in the prefix cache.

A hit needs the blocks of every KV group. Of such a drafter's, vLLM caches only those at the end of
the prompt. The next turn then misses the whole answer, and on a hybrid all that came before too,
back to an earlier state.

Mirrors vllm.v1.core.single_type_kv_cache_manager.DFlashSlidingWindowManager.reachable_block_mask
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.engine.state import CacheState

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager
    from vllm.v1.request import Request


def join(scheduler: Scheduler) -> None:
    from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager

    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        if isinstance(manager, DFlashSlidingWindowManager):
            CacheState.of(manager).keeps_answers = True


def with_answer(
    manager: DFlashSlidingWindowManager, request: Request, first: int, mask: list[bool]
) -> list[bool]:
    """`mask` says which blocks to cache, from `first` on. It gains all that a later turn reads."""
    start = (request.num_prompt_tokens - manager.num_retained_tokens) // manager.block_size
    return [is_kept or block >= start for block, is_kept in enumerate(mask, first)]
