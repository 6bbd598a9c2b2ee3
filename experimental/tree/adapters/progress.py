"""With a pipeline, each step tells the stages how many results the scheduler has had."""

from typing import Any, NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput

from graft.engine.state import StepState

_NOTE = "tree progress"


class Progress(NamedTuple):
    number: int = 0  # of this step
    answered: int = 0  # the scheduler has the results of the steps before this one

    @classmethod
    def of(cls, step: SchedulerOutput) -> "Progress":
        """The steps of vLLM's warm-up bypass the scheduler, and so have none."""
        return StepState.of(step).notes.get(_NOTE) or cls()


class ProgressKeeper:
    def __init__(self) -> None:
        self.number = self.answered = 0

    def stamp(self, step: SchedulerOutput) -> None:
        StepState.of(step).notes[_NOTE] = Progress(self.number, self.answered)
        self.number += 1

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        self.answered = Progress.of(step).number + 1
