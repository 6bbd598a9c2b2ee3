"""A step's output gets room for what experiments tell the scheduler."""

from typing import Any

from vllm.v1.outputs import ModelRunnerOutput


class ReportingOutput(ModelRunnerOutput):
    """vLLM's class has slots, and takes no further attribute."""

    def __init__(self, output: ModelRunnerOutput, reports: dict[str, Any]) -> None:
        for name in ModelRunnerOutput.__slots__:
            setattr(self, name, getattr(output, name))
        self.graft_reports = reports
