"""Branches need a speculator of their own. The tree experiment then sizes the tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from graft.errors import GraftError
from graft.experimental.tree.interface import config as tree
from graft.settings import MAX_NODES, Settings

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger("vllm.graft.branch_draft")


class _Branching:
    builders: tuple[str, ...] = ("best-first", "branches")
    spec_config: SpeculativeConfig

    @property
    def num_lookahead_tokens(self) -> int:
        """Each branch has a KV slot of its own in every pass after the first."""
        shape = tree.shape_of(self.spec_config)
        return (shape.depth - 1) * shape.width + 1


class StandaloneBranchConfig(_Branching, tree.StandaloneTreeConfig):
    speculator_class = f"{__package__}.speculator.StandaloneBranchSpeculator"


class EagleBranchConfig(_Branching, tree.EagleTreeConfig):
    speculator_class = f"{__package__}.speculator.EagleBranchSpeculator"


class MTPBranchConfig(_Branching, tree.MTPTreeConfig):
    speculator_class = f"{__package__}.speculator.MTPBranchSpeculator"


class Gemma4BranchConfig(_Branching, tree.Gemma4TreeConfig):
    speculator_class = f"{__package__}.assistant.speculator.AssistantSpeculator"


_METHODS: dict[str, type] = {
    "graft_branch_draft_model": StandaloneBranchConfig,
    "graft_branch_eagle3": EagleBranchConfig,
    "graft_branch_mtp": MTPBranchConfig,
    "graft_branch_gemma4": Gemma4BranchConfig,
}


def register_methods() -> None:
    for name, config_class in _METHODS.items():
        register_speculative_method(name, config_class)


def is_required(settings: Settings) -> bool:
    """The user may ask for branches. Otherwise best-first drafts them only where it can."""
    is_given = settings.width or settings.draft_path == "kernel"
    return settings.tree == "branches" or (settings.tree == "best-first" and bool(is_given))


def choose_method(config: VllmConfig, settings: Settings) -> None:
    spec = config.speculative_config
    chain = spec and type(spec.speculator_config)
    method = next((name for name, each in _METHODS.items() if chain is _stock_of(each)), None)
    if settings.draft_path and (method != "graft_branch_gemma4" or settings.tree == "star"):
        raise GraftError(
            "--draft-path needs Gemma-4's assistant as the drafter, and --tree branches or "
            "best-first."
        )
    if is_required(settings):
        if method is None:
            raise GraftError(
                "Branches need an EAGLE-3, MTP or standalone drafter. With DFlash or with none, "
                "use --tree best-first, without --width."
            )
        if layers := _unbranching_layers(config):
            raise GraftError(
                f"A drafter with {layers} cannot draft branches. Use --tree best-first, without "
                "--width."
            )
        if _is_cut_by_chain(settings):
            raise GraftError(
                "--trunc can cut branches only with --tree best-first and tuned scores."
            )
        spec.custom_method = method
    elif method and settings.tree == "best-first":
        if reason := _unbranching_layers(config) or _why_not_by_default(config, settings):
            logger.warning("graft: the drafter continues only its chain, because of %s.", reason)
        else:
            spec.custom_method = method


def _stock_of(config_class: type) -> type:
    return next(each for each in config_class.__mro__ if each.__module__.startswith("vllm."))


def _unbranching_layers(config: VllmConfig) -> str | None:
    drafter = config.speculative_config.draft_model_config
    text = drafter.hf_text_config
    kinds = {
        "chunked attention": text.model_type.startswith("llama4"),
        "a pooled indexer": tree.has_pools(drafter),
        "FlashInfer": tree.gets_flashinfer(config),
        "Kimi's MLA": hasattr(text, "linear_attn_config"),
    }
    return next((name for name, is_so in kinds.items() if is_so), None)


def _is_cut_by_chain(settings: Settings) -> bool:
    """Without learned chances, --trunc needs vLLM's estimator, which cannot score branches."""
    is_calibrated = settings.tree == "best-first" and settings.scores != "drafter"
    return settings.trunc is not None and not is_calibrated


def _why_not_by_default(config: VllmConfig, settings: Settings) -> str | None:
    scheduler, passes = (
        config.scheduler_config,
        config.speculative_config.num_speculative_tokens - 1,
    )
    reasons = {
        "--trunc with --scores drafter": _is_cut_by_chain(settings),
        "its --depth": passes * tree.DEFAULT_WIDTH > MAX_NODES,
        "the low --max-num-batched-tokens": (
            scheduler.max_num_seqs * tree.DEFAULT_WIDTH > scheduler.max_num_batched_tokens
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
