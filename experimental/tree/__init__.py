"""Draft trees: the target verifies many continuations of a request in one forward pass.

A step goes through the folders in order: drafters, build, sizing, and verify with layers.
docs/architecture.md explains the stages, and the terms that they share.

vLLM loads this module in every process, so the parts that need torch are imported on use.

Uses vllm.sampling_params.SamplingParams
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graft.engine.state import SchedulerState
from graft.experiments import REPORT_PATCHES, VERIFIED_STEPS, Experiment, StepHooks
from graft.settings import Settings

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

OUTCOMES = {
    "nodes_verified": "Live nodes that the target has verified.",
    "side_branch_rescues": "Steps that accepted a node other than its parent's first choice.",
    "full_accepts": "Steps that accepted a path of the tree's whole depth.",
}
_PAYOFF = {
    "step_seconds": "Time of the steps for which a speed-up was estimated.",
    "plain_step_seconds": "Estimated time of those steps' tokens with no speculation.",
}


class TreeExperiment(Experiment):
    switch = "tree"
    default = "best-first"
    title = "trees"
    attention_backends = ("FLASH_ATTN", "TRITON_ATTN")
    needs_draft_states = False
    counters = OUTCOMES | VERIFIED_STEPS | _PAYOFF
    run_time_settings = ("max_nodes", "memory", "nodes", "scores", "width")
    patches = (
        "after_sample",
        "attach",
        "attend",
        "attend_latent",
        "before_forward",
        "begin_step",
        "check_loaded",
        "check_model",
        "choose_attention",
        "compile_factors",
        "configure",
        "count_delivered",
        "decode_graphs",
        "draft_states",
        "drafter_config",
        "filter_rows",
        "fits_lora",
        "join_scheduler",
        "latent_rows",
        "may_chunk_scores",
        "may_pad",
        "open_request",
        "record_routes",
        "recur_convolution",
        "recur_delta",
        "recur_mamba",
        "select_keys",
        "stamp_step",
        *REPORT_PATCHES,
    )

    def register(self) -> None:
        from .config import register_methods

        register_methods()

    def configure(self, config: VllmConfig, settings: Settings) -> Settings:
        from .config import add_lookup_drafter, shape_of, turn_chain_into_tree
        from .limits import check_config

        can_look_up = settings.tree == "best-first" and settings.scores != "drafter"
        if config.speculative_config is None and can_look_up:
            add_lookup_drafter(config)
        check_config(config)
        turn_chain_into_tree(config, settings)
        shape = shape_of(config.speculative_config)
        size: dict[str, Any] = {"nodes": shape.nodes, "max_nodes": None}
        if shape.is_auto:
            size = {"nodes": "auto", "max_nodes": shape.nodes}
        return replace(settings, **size)

    def trim_compile_factors(self, config: VllmConfig, factors: dict[str, Any]) -> None:
        """Of a tree's shape, only the depth is compiled: into a block drafter's layers."""
        from .config import shape_of

        spec = config.speculative_config
        if spec is not None and spec.speculator_options:
            factors["speculative"]["speculator_options"] = shape_of(spec).depth
        elif spec is not None:  # the drafter's view
            factors["speculative"]["speculator_options"] = spec.num_speculative_tokens
        factors["additional"]["graft"]["tree"] = True

    def check_model(self, config: VllmConfig, model: nn.Module) -> None:
        from .limits import check_model

        check_model(config, model)

    def drafter_config(self, config: VllmConfig) -> VllmConfig:
        from .config import layers_config

        return layers_config(config)

    def decode_graphs(self, config: VllmConfig, widest: int) -> dict[int, int]:
        from .config import decode_graphs

        return decode_graphs(config, widest)

    def latent_rows(self, config: VllmConfig, rows: int) -> int:
        """It never gets a tree. A drafter may give it a block of its own depth."""
        from .config import shape_of

        spec = config.speculative_config
        if spec is None or not spec.speculator_options:  # a view of the config that has no trees
            return rows
        return min(rows, config.scheduler_config.max_num_seqs * (shape_of(spec).depth + 1))

    def filter_rows(self, config: VllmConfig, rows: int) -> int:
        from .verify.sampler import max_chunk_rows

        return min(rows, max(max_chunk_rows(config), config.scheduler_config.max_num_seqs))

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        from .verify.grammar.masker import mask_trees

        mask_trees(scheduler)
        state = SchedulerState.of(scheduler)
        # vLLM would report the padding rows as more tokens of the prompt.
        state.may_pad = lambda params: params.prompt_logprobs is None
        if settings.memory:
            from .build.answers import Collector

            state.stampers.append(Collector(scheduler.requests).stamp)
        if settings.nodes == "auto":
            from .sizing.pacer import Pacer

            scheduler.dynamic_sd_lookup = pacer = Pacer(scheduler, settings)
            state.stampers.append(pacer.stamp)
            state.observers.append(pacer.see_result)

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .limits import check_runner
        from .shared_graphs import share_graphs
        from .verify.verifier import TreeVerifier

        check_runner(runner)
        share_graphs(runner)
        return TreeVerifier(runner)


EXPERIMENT = TreeExperiment()
