"""A vLLM worker extension for the benchmark."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class BenchWorker:
    model_runner: Any

    def scramble(self) -> None:
        """Makes each token a random function of the last. vLLM's dummy weights soon repeat one."""
        torch.manual_seed(0)
        for layer in self.model_runner.model.modules():
            if isinstance(layer, VocabParallelEmbedding):  # the head is one too
                layer.weight.data.normal_()

    def allocated_gib(self) -> float:
        return torch.cuda.memory_allocated() / 2**30
