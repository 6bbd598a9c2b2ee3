"""Connects `Budget` to vLLM's scheduler: supplies each step's tree size, and times the steps."""

import time
from typing import Any

from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from graft.engine.state import SchedulerState
from graft.settings import Settings

from ..config import shape_of
from .budget import Budget


class Pacer:
    """Replaces the scheduler's table of drafts by batch size, so it is indexed like a list."""

    def __init__(self, scheduler: Scheduler, boot: Settings) -> None:
        config = scheduler.vllm_config
        shape, in_a_step = shape_of(config.speculative_config), scheduler.max_num_scheduled_tokens
        in_graphs = decode_cudagraph_capture_max_tokens(config.compilation_config)
        max_rows = min(in_graphs or in_a_step, in_a_step)
        self.budget = Budget(shape.sizes, max_rows, has_drafter=shape.depth > 0)
        self.boot, self.watcher = boot, SchedulerState.of(scheduler).control
        self.last_nodes: int | None = None
        self.last_requests: set[str] = set()
        self.last_time = 0.0

    def __getitem__(self, batch: int) -> int:
        settings = self.watcher.settings if self.watcher else self.boot
        if isinstance(settings.nodes, int):
            return settings.nodes
        assert settings.max_nodes is not None
        return self.budget.choose(batch, settings.max_nodes)

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        rows = step.num_scheduled_tokens
        if not rows:
            return
        now, nodes = time.perf_counter(), step.num_spec_tokens_to_schedule
        if "tree" in reports:
            self.budget.gains.observe(*reports["tree"])
        is_steady = not step.scheduled_new_reqs and set(rows.values()) == {nodes + 1}
        # A request that was not in the last step may have found the engine idle.
        if is_steady and nodes == self.last_nodes and rows.keys() <= self.last_requests:
            self.budget.observe_time(len(rows), nodes, now - self.last_time)
        self.last_nodes = nodes if is_steady else None
        self.last_requests, self.last_time = set(rows), now
