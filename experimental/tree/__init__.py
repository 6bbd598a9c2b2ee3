"""Verifies a tree of drafts for each request, in one forward pass.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.experiments import Experiment, StepHooks
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class TreeExperiment(Experiment):
    switch = "tree"
    patches = (
        "admit",
        "after_sample",
        "attach",
        "attend",
        "before_forward",
        "configure",
        "join_scheduler",
        "may_pad",
    )

    def register(self) -> None:
        from .config import register_methods

        register_methods()

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        from .config import turn_chain_into_tree
        from .limits import check_config

        check_config(config)
        turn_chain_into_tree(config, settings)

    def admit(self, params: SamplingParams) -> None:
        from .fallback import count_fallback

        count_fallback(params)

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        # vLLM would report the padding rows as more tokens of the prompt.
        scheduler.graft_may_pad = lambda params: params.prompt_logprobs is None

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .limits import check_runner
        from .verifier import TreeVerifier

        check_runner(runner)
        return TreeVerifier(runner)


EXPERIMENT = TreeExperiment()
