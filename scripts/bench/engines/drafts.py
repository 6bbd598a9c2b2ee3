"""A benchmark changes each step's drafts here, in graft's engines and in stock vLLM's alike."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from graft.engine.state import RunnerState
from graft.experiments import StepHooks

Change = Callable[[Any, Tensor], Tensor]  # takes vLLM's InputBatch and the drafts


class _Hook(StepHooks):
    def __init__(self, change: Change) -> None:
        self.change = change

    def after_draft(self, batch: Any, num_sampled: Tensor, drafts: Tensor) -> Tensor:
        return self.change(batch, drafts)


def change_drafts(runner: Any, change: Change) -> None:
    if state := RunnerState.find(runner):  # the last hook has the last word
        state.steps.append(_Hook(change))
        return
    propose = runner.speculator.propose  # stock vLLM has no such hook

    def changed(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        return change(batch, propose(batch, *args, **kwargs))

    runner.speculator.propose = changed
