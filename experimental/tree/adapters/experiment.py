"""`TreeExperiment` answers graft's hooks.

vLLM loads this module in every process, so the parts that need torch are imported on use.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from graft.experiments import REPORT_PATCHES, VERIFIED_STEPS, Experiment, StepHooks
from graft.settings import Settings

from ..metrics import OUTCOMES, PAYOFF
from ..shape import PATH, learns

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class TreeExperiment(Experiment):
    switch = "tree"
    default = "best-first"
    title = "trees"
    attention_backends: ClassVar[tuple[str, ...]] = (
        "FLASH_ATTN",
        "TRITON_ATTN",
        # These count a row's keys from its own list. FLASHINFER_MLA_SPARSE_SM90 goes by the row's
        # place in a chain, and so would drop or repeat keys on a side branch.
        "FLASH_ATTN_MLA_SPARSE",
        "FLASH_ATTN_MLA_SPARSE_FA4",
        "FLASHINFER_MLA_SPARSE",
        "FLASHINFER_MLA_SPARSE_SM120",
        "FLASHMLA_SPARSE",
    )
    needs_draft_states = False
    counters = OUTCOMES | VERIFIED_STEPS | PAYOFF
    run_time_settings = (
        "max_nodes",
        "memory",
        "nodes",
        "quantize_drafter",
        "scores",
        "successors",
        "width",
    )
    patches = (
        "after_draft",
        "after_sample",
        "after_stage",
        "attach",
        "attend",
        "attend_kimi",
        "attend_latent",
        "before_forward",
        "before_receive",
        "begin_step",
        "cache_drafter_blocks",
        "cap_warm_up",
        "capture_mamba",
        "check_loaded",
        "check_model",
        "choose_attention",
        "compile_factors",
        "configure",
        "count_delivered",
        "count_drafts",
        "count_tokens",
        "decode_graphs",
        "draft_states",
        "drafter_config",
        "end_warm_up",
        "filter_rows",
        "fits_lora",
        "fuse_delta",
        "graph_support",
        "idle_rows",
        "join_scheduler",
        "latent_rows",
        "lora_inputs",
        "may_chunk_scores",
        "may_pad",
        "new_weights",
        "num_drafts",
        "open_request",
        "order_batch",
        "record_routes",
        "recur_convolution",
        "recur_delta",
        "recur_kda_glm",
        "recur_kda_k3",
        "recur_kda_linear",
        "recur_mamba",
        "repeat_inputs",
        "repeat_slots",
        "replace_attn_groups",
        "replace_cudagraph_manager",
        "replace_draft_tokens_handler",
        "replace_recoverssm",
        "replace_rejection_sampler",
        "replace_structured_output_manager",
        "replace_structured_outputs_worker",
        "select_keys",
        "select_pools",
        "send_drafts",
        "share_rows",
        "skip_drafter",
        "stamp_step",
        "start_engine",
        "sync_ranks",
        *REPORT_PATCHES,
    )

    def register(self) -> None:
        from .config import register_methods

        register_methods()

    def resolve(self, config: VllmConfig, settings: Settings) -> Settings:
        from .choice import choose_tree
        from .config import add_lookup_drafter

        if settings.tree == "auto":
            settings = settings.with_values(tree=choose_tree(config))
        can_look_up = settings.tree in ("best-first", PATH) and settings.scores != "drafter"
        if config.speculative_config is None and can_look_up:
            add_lookup_drafter(config)
            if settings.successors is None and settings.tree != PATH:
                from .successors.choice import default_choice

                settings = settings.with_values(successors=default_choice(config))
        return settings

    def variant(self, settings: Settings) -> Experiment:
        return _PATHS if settings.tree == PATH else self

    def configure(self, config: VllmConfig, settings: Settings) -> Settings:
        from .config import shape_of, turn_chain_into_tree
        from .support import check_config, check_context

        check_config(config, is_path=settings.tree == PATH)
        turn_chain_into_tree(config, settings)
        if learns(settings):
            from .successors.choice import check_choice

            check_choice(config, settings.successors)
        check_context(config)
        shape = shape_of(config.speculative_config)
        size: dict[str, Any] = {"nodes": shape.nodes, "max_nodes": None}
        if shape.is_auto:
            size = {"nodes": "auto", "max_nodes": shape.nodes}
        return replace(settings, **size)

    def trim_compile_factors(self, config: VllmConfig, factors: dict[str, Any]) -> None:
        """Of a tree's shape, only the depth is compiled: into a block drafter's layers."""
        from .config import has_shape, own_options, shape_of

        if (spec := config.speculative_config) is not None:
            # The drafter's view has its depth in place of the nodes.
            depth = shape_of(spec).depth if has_shape(spec) else spec.num_speculative_tokens
            factors["speculative"]["speculator_options"] = repr((depth, own_options(spec)))
        factors["additional"]["graft"]["tree"] = PATH if self is _PATHS else True

    def check_model(self, config: VllmConfig, model: nn.Module) -> None:
        from .support import check_model

        check_model(config, model)

    def drafter_config(self, config: VllmConfig) -> VllmConfig:
        from .config import layers_config

        return layers_config(config)

    def decode_graphs(self, config: VllmConfig, widest: int) -> dict[int, int]:
        from .config import decode_graphs

        return decode_graphs(config, widest)

    def latent_rows(self, config: VllmConfig, rows: int) -> int:
        """Triton MLA needs room for K + 1 rows a request, since trees bypass that kernel."""
        from .config import has_shape, shape_of

        spec = config.speculative_config
        if not has_shape(spec):
            return rows
        return min(rows, config.scheduler_config.max_num_seqs * (shape_of(spec).depth + 1))

    def filter_rows(self, config: VllmConfig, rows: int) -> int:
        from .sampler import max_chunk_rows

        return min(rows, max(max_chunk_rows(config), config.scheduler_config.max_num_seqs))

    def graph_support(self, runner: GPUModelRunner, stock: Any) -> Any:
        from .graphs import graph_support

        return graph_support(runner, stock)

    def replace(self, name: str, owner: Any, stock: Any) -> Any:
        if name == "structured_output_manager":  # in the scheduler's process, which has no model
            from .grammar.masker import TreeMasker

            return TreeMasker(owner.vllm_config)
        from .parts import PARTS

        return PARTS[name](owner, stock) if name in PARTS else stock

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        from .scheduler import join_scheduler

        join_scheduler(scheduler, settings)

    def start_engine(self, core: EngineCore, settings: Settings) -> None:
        from .boot_timing import time_graphs

        time_graphs(core)
        if learns(settings):
            from .successors.start import give_table

            give_table(core, settings.successors)

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .parts import forward_of
        from .support import check_runner

        check_runner(runner)
        forward = forward_of(runner)
        forward.attach()
        return forward


class PathExperiment(TreeExperiment):
    """One path is a chain, so the target's layers, their backends and their states stay vLLM's."""

    attention_backends = ()
    needs_draft_states = True

    def check_model(self, config: VllmConfig, model: nn.Module) -> None: ...

    def latent_rows(self, config: VllmConfig, rows: int) -> int:
        return rows

    def graph_support(self, runner: GPUModelRunner, stock: Any) -> Any:
        return stock

    def replace(self, name: str, owner: Any, stock: Any) -> Any:
        is_for_layers = name in ("attn_groups", "recoverssm")
        if is_for_layers or not getattr(owner, "is_last_pp_rank", True):
            return stock
        return super().replace(name, owner, stock)

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from .pipeline import PathStage

        return super().attach(runner, settings) if runner.is_last_pp_rank else PathStage()


EXPERIMENT, _PATHS = TreeExperiment(), PathExperiment()
