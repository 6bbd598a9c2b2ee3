"""Truncation marks hopeless drafts dead, so that a MoE reads no expert weights for them.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from graft.experiments import REPORT_PATCHES, VERIFIED_STEPS, Experiment, StepHooks
from graft.paths import require_writable
from graft.settings import Settings

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = logging.getLogger("vllm.graft.draft_trunc")


class TruncationExperiment(Experiment):
    switch = "trunc"
    default = "0.3"
    title = "truncation"
    counters = {"dead_drafts": "Drafts that were cut."} | VERIFIED_STEPS
    run_time_settings = ("live", "trunc_log", "uncut_every")
    patches = (
        "after_experts",
        "after_sample",
        "allow_experts",
        "attach",
        "before_forward",
        "before_verify",
        "cache_drafter_blocks",
        "cap_warm_up",
        "check_loaded",
        "check_model",
        "compile_factors",
        "configure",
        "count_delivered",
        "count_verified",
        "dflash2_drafted",
        "open_request",
        "record_routes",
        "replace_acceptance_estimator",
        *REPORT_PATCHES,
    )

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        from graft.engine.graph_limits import is_small_gpu, limit_graphs

        from .limits import check_config

        if reason := self.why_idle(config):
            logger.warning("graft: %s", reason)
        else:
            check_config(config, settings)
            # Dead drafts keep their rows. Without a graph, the CPU would hide what they save.
            if not (settings.given().get("tree") or is_small_gpu(config)):
                limit_graphs(config, config.speculative_config.num_speculative_tokens + 1, False)
        if settings.trunc_log:
            require_writable(settings.trunc_log, "--trunc-log")

    def trim_compile_factors(self, config: VllmConfig, factors: dict[str, Any]) -> None:
        """Truncation can change the MoE's backend. Its threshold changes nothing."""
        factors["additional"]["graft"]["trunc"] = True

    def why_idle(self, config: VllmConfig) -> str | None:
        if config.model_config.is_moe:
            return None
        return "On a dense model --trunc has nothing to gain, and cuts nothing."

    def why_not_experts(self, experts: type) -> str | None:
        from .limits import why_not_experts

        return why_not_experts(experts)

    def check_model(self, config: VllmConfig, model: nn.Module) -> None:
        from .limits import check_model

        if config.model_config.is_moe:
            check_model(config, model)

    def replace(self, name: str, owner: Any, stock: Any) -> Any:
        if name != "acceptance_estimator" or not owner.vllm_config.model_config.is_moe:
            return stock
        from .estimator import estimator_for
        from .limits import has_learned_chances

        settings = Settings(**owner.vllm_config.additional_config["graft"])
        # It costs the drafter the logits of every depth.
        is_needed = settings.trunc_log or not has_learned_chances(settings)
        return estimator_for(owner) if is_needed else stock

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .cut import Cut
        from .limits import check_experts

        if not runner.model_config.is_moe:
            return StepHooks()
        check_experts(runner)
        return Cut(runner, settings)


EXPERIMENT = TruncationExperiment()
