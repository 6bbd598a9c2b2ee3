"""With `--trunc auto`, the device picks each step's threshold, at a price from the steps' times."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from graft.engine.events import recorded_event

from .prices import Experts, Prices, Timing
from .threshold import best_threshold

_SECONDS_APART = 0.02  # of the steps that are timed, since timing one takes the CPU's time


@dataclass
class _Step:
    rows: int
    requests: int
    result: Tensor  # of `best_threshold`, on its way to the host
    events: list[Any]  # the forward pass begins, the step has sampled, and the next one begins


class AutoThreshold:
    def __init__(self, model: ModelConfig, device: torch.device) -> None:
        count = model.get_num_experts()
        self.experts = Experts(count, min(count, model.get_num_experts_per_tok() or 1))
        self.prices = Prices()
        self.steps: deque[_Step] = deque()  # that are being timed
        self.due = 0.0
        nothing = torch.zeros(1, device=device)
        best_threshold(nothing, nothing.int(), 1, self.experts, 1.0)  # compiles the kernel

    def pick(self, batch: InputBatch, chances: Tensor) -> Tensor:
        others, price = batch.num_tokens - batch.num_draft_tokens, self.prices.tokens_a_set
        result = best_threshold(chances, batch.expanded_local_pos, others, self.experts, price)
        if not batch.has_prefill and (now := time.perf_counter()) >= self.due:
            self.due = now + _SECONDS_APART
            copy = result.to("cpu", non_blocking=True)
            self.steps.append(_Step(batch.num_tokens_after_padding, others, copy, []))
        return result[0]

    def begin_forward(self) -> None:
        """Steps whose events have all passed are learned from. This never waits for the GPU."""
        if waiting := [each for each in self.steps if len(each.events) in (0, 2)]:
            event = recorded_event()
            for step in waiting:
                step.events.append(event)
        while self.steps and len(self.steps[0].events) == 3 and self.steps[0].events[2].query():
            self.prices.observe(self._timing(self.steps.popleft()))

    def end_forward(self) -> None:
        if self.steps and len(events := self.steps[-1].events) == 1:
            events.append(recorded_event())

    def _timing(self, step: _Step) -> Timing:
        (_, kept, tokens), (start, *ends) = step.result.tolist(), step.events
        sets = self.experts.sets(step.requests + kept)
        return Timing(step.rows, sets, step.requests + tokens, *map(start.elapsed_time, ends))
