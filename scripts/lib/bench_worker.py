"""A vLLM worker extension for the benchmark."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

import scripts.lib.shared_experts  # noqa: F401  (registers its load format)


class BenchWorker:
    model_runner: Any

    def scramble(self) -> None:
        """Makes each token a random function of the last. vLLM's dummy weights soon repeat one."""
        torch.manual_seed(0)
        for layer in self.model_runner.model.modules():
            if isinstance(layer, VocabParallelEmbedding):  # the head is one too
                layer.weight.data.normal_()

    def draw_drafts(self) -> None:
        """Makes each draft a random token. Dummy drafters repeat one, which takes few experts."""
        speculator, vocabulary = self.model_runner.speculator, self.model_runner.vocab_size
        propose = speculator.propose

        def at_random(*args: Any, **kwargs: Any) -> torch.Tensor:
            drafts: torch.Tensor = propose(*args, **kwargs)
            return drafts.where(drafts < 0, torch.randint_like(drafts, vocabulary))

        speculator.propose = at_random

    def allocated_gib(self) -> float:
        return torch.cuda.memory_allocated() / 2**30
