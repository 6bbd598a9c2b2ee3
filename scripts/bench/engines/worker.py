"""This vLLM worker extension prepares random weights, and times the drafter."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

import scripts.bench.engines.shared_experts
import scripts.lib.random_weights  # noqa: F401  (each registers its load format)
from scripts.bench.engines.drafts import change_drafts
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
        vocabulary = self.model_runner.vocab_size

        def at_random(batch: Any, drafts: Tensor) -> Tensor:
            return drafts.where(drafts < 0, torch.randint_like(drafts, vocabulary))

        change_drafts(self.model_runner, at_random)

    def start_timing(self, requests: int) -> None:
        """This times the drafter and the builder in each step that decodes that many requests."""
        runner, is_first = self.model_runner, not hasattr(self, "events")
        self.timed_requests: int | None = requests
        self.events: list[tuple[Any, Any]] = []
        if is_first:
            self.filler = torch.empty(_L2_BYTES, dtype=torch.int8, device=runner.device)
            runner.speculator.propose = functools.partial(self._start, runner.speculator.propose)
            change_drafts(runner, self._stop)

    def take_timing(self) -> float:
        """The result is the median ms of the later half of the steps."""
        self.timed_requests = None
        torch.cuda.synchronize()
        later = self.events[len(self.events) // 2 :]
        return statistics.median(start.elapsed_time(end) for start, end in later)

    def _start(self, propose: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self.timed_requests:
            torch.cuda._sleep(_HEAD_START)
            self.filler.zero_()
            self.started = _recorded_event()
        return propose(*args, **kwargs)

    def _stop(self, batch: Any, drafts: Tensor) -> Tensor:
        if batch.num_reqs == self.timed_requests and not batch.has_prefill:
            self.events.append((self.started, _recorded_event()))
        return drafts


def _recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
