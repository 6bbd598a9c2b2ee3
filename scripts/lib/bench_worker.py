"""A vLLM worker extension for the benchmark."""

from typing import Any

import torch


class BenchWorker:
    model_runner: Any

    def scramble(self) -> None:
        """Makes each token a random function of the last. vLLM's dummy weights soon repeat one."""
        torch.manual_seed(0)
        model = self.model_runner.model
        for layer in (model.model.embed_tokens, model.lm_head):
            layer.weight.data.normal_()

    def allocated_gib(self) -> float:
        return torch.cuda.memory_allocated() / 2**30
