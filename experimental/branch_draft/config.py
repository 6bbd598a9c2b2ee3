"""Picks the speculator that drafts branches. The tree experiment then sizes its tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from graft.errors import GraftError
from graft.experimental.tree import config as tree
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig


class _Branching:
    builders = ("best-first", "branches")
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
    speculator_class = f"{__package__}.speculator.Gemma4BranchSpeculator"


_METHODS: dict[str, type] = {
    "graft_branch_draft_model": StandaloneBranchConfig,
    "graft_branch_eagle3": EagleBranchConfig,
    "graft_branch_mtp": MTPBranchConfig,
    "graft_branch_gemma4": Gemma4BranchConfig,
}


def register_methods() -> None:
    for name, config_class in _METHODS.items():
        register_speculative_method(name, config_class)


def choose_method(config: VllmConfig, settings: Settings) -> None:
    spec = config.speculative_config
    stock = spec and type(spec.speculator_config)
    names = [name for name, each in _METHODS.items() if stock in each.__bases__[1].__bases__]
    if not names:
        raise GraftError(
            "Branches need an EAGLE-3, MTP or standalone drafter. With DFlash or with none, use "
            "--tree best-first, without --width."
        )
    if settings.trunc is not None and (settings.tree == "branches" or settings.scores == "drafter"):
        raise GraftError("--trunc can cut branches only with --tree best-first and tuned scores.")
    (spec.custom_method,) = names
