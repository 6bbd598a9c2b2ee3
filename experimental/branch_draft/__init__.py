"""A drafter that runs once per token can draft several branches, for a tree to verify.

W branches of depth K take the same K forward passes as one chain, with W rows per request.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.experiments import REPORT_PATCHES, Experiment, StepHooks
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

PATH_COUNTERS = {
    "drafter_kernel_steps": "Steps in which Gemma-4's assistant drafted in one launch.",
    "drafter_loop_steps": "Steps in which Gemma-4's assistant drafted pass by pass.",
}


class BranchExperiment(Experiment):
    switch = "tree"
    default = "best-first"
    counters = PATH_COUNTERS
    run_time_settings = ("draft_path",)
    patches = ("attach", "attend", "attend_latent", "configure", "select_keys", *REPORT_PATCHES)

    def register(self) -> None:
        from .config import register_methods

        register_methods()

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        from .config import choose_method

        choose_method(config, settings)

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .speculator import BranchSpeculator

        if not isinstance(runner.speculator, BranchSpeculator):
            return StepHooks()
        return runner.speculator.attach(settings)


EXPERIMENT = BranchExperiment()
