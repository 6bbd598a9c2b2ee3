"""A drafter that has no adapter here stays vLLM's own. Its chain gives a path's candidates."""

import math

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ...candidates.choices import Candidates, Choices
from ...stage_graphs import StageGraphs

_CHANCE = 0.6  # of a draft, which comes with no score. Tuned scores learn how far to trust it.


class ForeignDrafter:
    acceptance_estimator = None  # vLLM's own speculator teaches it, if it has one
    takes_unequal_trees = False

    def __init__(self, runner: GPUModelRunner, depth: int) -> None:
        max_num_reqs, device = runner.max_num_reqs, runner.device
        estimator = getattr(runner.speculator, "acceptance_estimator", None)
        self.predictions = estimator and estimator.predictions
        self.temperatures = torch.zeros(max_num_reqs, device=device)
        self.choices = Choices.allocate((max_num_reqs, depth, 1), device)
        self.choices.scores.fill_(math.log(_CHANCE))
        follows = torch.tensor([*range(1, depth), -1], dtype=torch.int32, device=device)
        self.follows = follows[None, :, None].expand_as(self.choices.tokens)

    def begin_step(self, step: SchedulerOutput) -> None: ...

    def put_off(self, *step: object) -> bool:
        return False

    def take(self, drafts: Tensor, count: int) -> None:
        """vLLM's speculator has drafted the first `count` columns. Any draft may be -1."""
        tokens = self.choices.tokens[: len(drafts), :, 0]
        tokens[:, :count], tokens[:, count:] = drafts[:, :count], -1

    def candidates(self, num_reqs: int, max_depth: int, graphs: StageGraphs) -> Candidates:
        return Candidates(
            self.choices, self.follows, self.temperatures, predictions=self.predictions
        )
