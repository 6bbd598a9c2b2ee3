"""A vLLM worker extension for the benchmark."""

from typing import Any

import torch


class BenchWorker:
    model_runner: Any

    def scramble_head(self) -> None:
        """vLLM's dummy head equals its dummy embedding, so the model would repeat one token."""
        torch.manual_seed(0)
        self.model_runner.model.lm_head.weight.data.normal_()

    def allocated_gib(self) -> float:
        return torch.cuda.memory_allocated() / 2**30
