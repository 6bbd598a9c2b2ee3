"""Drafts W branches in the K passes of one chain, for the tree experiment to verify.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.experiments import Experiment, StepHooks
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def _is_wanted(settings: Settings) -> bool:
    return settings.tree == "branches" or (settings.tree == "best-first" and bool(settings.width))


class BranchExperiment(Experiment):
    switch = "tree"
    default = "best-first"
    patches = ("attach", "attend", "configure")

    def register(self) -> None:
        from .config import register_methods

        register_methods()

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        if _is_wanted(settings):
            from .config import choose_method

            choose_method(config, settings)

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        if _is_wanted(settings):
            runner.speculator.attach_layers()
        return StepHooks()


EXPERIMENT = BranchExperiment()
