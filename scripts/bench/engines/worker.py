"""This vLLM worker extension prepares random weights, and times the drafter.

It and replay.py wrap `model_runner.speculator.propose`.
"""

import statistics
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

import scripts.bench.engines.shared_experts
import scripts.lib.random_weights  # noqa: F401  (each registers its load format)
from scripts.bench.engines.replay import Replay

_L2_BYTES = 256 << 20  # a real target's pass leaves nothing of the drafter in the cache
_HEAD_START = 8_000_000  # GPU cycles, in which the host queues all of the drafter's work


class BenchWorker(Replay):
    def scramble(self) -> None:
        """Make each token a random function of the last. vLLM's dummy weights soon repeat one."""
        torch.manual_seed(0)
        for layer in self.model_runner.model.modules():
            if isinstance(layer, VocabParallelEmbedding):  # the head is one too
                layer.weight.data.normal_()

    def draw_drafts(self) -> None:
        """Make each draft a random token. Dummy drafters repeat one, which takes few experts."""
        speculator, vocabulary = self.model_runner.speculator, self.model_runner.vocab_size
        propose = speculator.propose

        def at_random(*args: Any, **kwargs: Any) -> Tensor:
            drafts: Tensor = propose(*args, **kwargs)
            return drafts.where(drafts < 0, torch.randint_like(drafts, vocabulary))

        speculator.propose = at_random

    def start_timing(self, requests: int) -> None:
        """Time the drafter in each step that decodes that many requests."""
        speculator = self.model_runner.speculator
        self.untimed_propose = speculator.propose
        self.events: list[list[Any]] = []
        filler = torch.empty(_L2_BYTES, dtype=torch.int8, device=speculator.device)

        def propose(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch.cuda._sleep(_HEAD_START)
            filler.zero_()
            events[0].record()
            drafts = self.untimed_propose(batch, *args, **kwargs)
            events[1].record()
            if batch.num_reqs == requests and not batch.has_prefill:
                self.events.append(events)
            return drafts

        speculator.propose = propose

    def take_timing(self) -> float:
        """The result is the median ms of the later half of the steps."""
        self.model_runner.speculator.propose = self.untimed_propose
        torch.cuda.synchronize()
        later = self.events[len(self.events) // 2 :]
        return statistics.median(start.elapsed_time(end) for start, end in later)
