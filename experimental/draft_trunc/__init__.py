"""Marks hopeless drafts dead, so that a MoE reads no expert weights for them.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from graft.experiments import REPORT_PATCHES, VERIFIED_STEPS, Experiment, StepHooks
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = logging.getLogger("vllm.graft.draft_trunc")


class TruncationExperiment(Experiment):
    switch = "trunc"
    default = "0.3"
    counters = {"dead_drafts": "Drafts that were cut."} | VERIFIED_STEPS
    patches = (
        "after_sample",
        "attach",
        "before_forward",
        "before_verify",
        "configure",
        "count_verified",
        "dflash2_drafted",
        *REPORT_PATCHES,
    )

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        from .limits import check_config

        if config.model_config.is_moe:
            check_config(config)
        else:
            logger.warning("graft: on a dense model --trunc has nothing to gain, and cuts nothing.")

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .cut import Cut
        from .limits import check_experts

        if not runner.model_config.is_moe:
            return StepHooks()
        check_experts(runner)
        return Cut(runner, settings)


EXPERIMENT = TruncationExperiment()
