"""vLLM's configuration for a chain becomes one for a tree.

vLLM has one number, num_speculative_tokens, for both the tokens drafted and the tokens verified.
The engine gets the nodes N there. The drafter gets a copy that still holds its depth K.
"""

from __future__ import annotations

import copy
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspine.config import DSpineSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import (
    Eagle3SpeculatorConfig,
    EagleSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.gemma4.config import Gemma4MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import MultiModuleMTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramGPUSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from graft.engine.graph_limits import (
    GRAPH_TOKENS,
    is_small_gpu,
    limit_graphs,
    ranks_step_together,
)
from graft.engine.limits import ranks_schedule_alone
from graft.errors import GraftError
from graft.settings import Settings

from ..shape import PATH, Shape
from .drafters.fit import check_drafter, why_unfit
from .drafters.precision import quantize_drafter
from .drafters.window import give_window
from .layers.recurrent.config import fit_blocks, is_recurrent

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger("vllm.graft.tree")

_SHAPE = "graft"  # its key among the speculator's options, beside any of a foreign drafter's own


def shape_of(spec: SpeculativeConfig) -> Shape:
    return Shape(**spec.speculator_options[_SHAPE])


def has_shape(spec: SpeculativeConfig | None) -> bool:
    """The drafter's view of the configuration has none."""
    return spec is not None and _SHAPE in (spec.speculator_options or {})


def own_options(spec: SpeculativeConfig) -> dict[str, Any]:
    return {name: each for name, each in (spec.speculator_options or {}).items() if name != _SHAPE}


class _TreeConfig:
    builders: tuple[str, ...] = ("best-first", "star")
    is_cut_to_fit = True  # the scheduler cuts a tree to fit a step; `fits_lora` reads this
    spec_config: SpeculativeConfig


class _BlockTreeConfig(_TreeConfig):
    sample_from_anchor: bool

    @property
    def num_query_tokens(self) -> int:
        return shape_of(self.spec_config).depth + (0 if self.sample_from_anchor else 1)


class _ChainTreeConfig(_TreeConfig):
    @property
    def num_lookahead_tokens(self) -> int:
        return shape_of(self.spec_config).depth


class DFlashTreeConfig(_BlockTreeConfig, DFlashSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.dflash.DFlashTreeSpeculator"


class DFlash2TreeConfig(_BlockTreeConfig, DFlash2SpeculatorConfig):
    speculator_class = f"{__package__}.drafters.dflash2.DFlash2TreeSpeculator"


class DSparkTreeConfig(_BlockTreeConfig, DSparkSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.dspark.DSparkTreeSpeculator"


class DSpineTreeConfig(_BlockTreeConfig, DSpineSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.dflash2.DSpineTreeSpeculator"


class StandaloneTreeConfig(_ChainTreeConfig, StandaloneARSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.StandaloneTreeSpeculator"


class Eagle1TreeConfig(_ChainTreeConfig, EagleSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.EagleTreeSpeculator"


class EagleTreeConfig(_ChainTreeConfig, Eagle3SpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.EagleTreeSpeculator"


class MTPTreeConfig(_ChainTreeConfig, MTPSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.MTPTreeSpeculator"


class MultiModuleMTPTreeConfig(_ChainTreeConfig, MultiModuleMTPSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.MultiModuleMTPTreeSpeculator"

    @property
    def num_prefill_lookahead_tokens(self) -> int:
        return shape_of(self.spec_config).depth


class Gemma4TreeConfig(_ChainTreeConfig, Gemma4MTPSpeculatorConfig):
    speculator_class = f"{__package__}.drafters.chain.Gemma4TreeSpeculator"


class LookupTreeConfig(_TreeConfig, NgramGPUSpeculatorConfig):
    builders = ("best-first",)
    speculator_class = f"{__package__}.drafters.lookup.LookupSpeculator"
    prefer_dense_token_history = False

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        super().configure(spec)
        # That is the target's own object, so vLLM's loaders would take the target for a drafter.
        spec.draft_model_config = copy.copy(spec.draft_model_config)


_METHODS: dict[str, type] = {
    "graft_tree_lookup": LookupTreeConfig,
    "graft_tree_dflash": DFlashTreeConfig,
    "graft_tree_dflash2": DFlash2TreeConfig,
    "graft_tree_dspark": DSparkTreeConfig,
    "graft_tree_dspine": DSpineTreeConfig,
    "graft_tree_draft_model": StandaloneTreeConfig,
    "graft_tree_eagle": Eagle1TreeConfig,
    "graft_tree_eagle3": EagleTreeConfig,
    "graft_tree_mtp": MTPTreeConfig,
    "graft_tree_multi_module_mtp": MultiModuleMTPTreeConfig,
    "graft_tree_gemma4": Gemma4TreeConfig,
}


def register_methods() -> None:
    for name, config_class in _METHODS.items():
        register_speculative_method(name, config_class)


def turn_chain_into_tree(config: VllmConfig, settings: Settings) -> None:
    spec = config.speculative_config
    model, is_path = config.model_config, settings.tree == PATH
    is_foreign = is_path and why_no_adapter(spec) is not None
    if not (is_foreign or hasattr(spec.speculator_config, "builders")):  # one of ours already
        spec.custom_method = _method_for(spec)
    depth = 0 if spec.custom_method == "graft_tree_lookup" else spec.num_speculative_tokens
    if is_path:
        shape = Shape.of_path(settings, depth, is_recurrent(model), is_foreign)
    else:
        shape = Shape.of(
            settings, depth, "branches" in spec.speculator_config.builders, model.use_mla
        )
    if shape.is_auto and (reason := _why_not_auto(config, is_foreign)):
        if settings.nodes == "auto":
            raise GraftError(f"--nodes auto does not work with {reason}. Give --nodes a number.")
        logger.warning("graft: with %s, the nodes are not chosen for each step.", reason)
        shape = replace(shape, is_auto=False)
    if shape.nodes >= config.scheduler_config.max_num_batched_tokens:
        raise GraftError(
            f"A tree of {shape.nodes} nodes and its root do not fit in a step. Raise "
            "--max-num-batched-tokens, or lower --nodes."
        )
    if not is_foreign:
        check_drafter(spec, shape.depth)
    if spec.custom_method == "graft_tree_dflash" and settings.quantize_drafter != "off":
        quantize_drafter(config)
    if settings.drafter_window:
        give_window(spec, settings.drafter_window)
    is_open = is_runtime_default(config.compilation_config.cudagraph_mode)
    may_share = is_open and not ranks_step_together(config)
    shape = replace(shape, may_share_graphs=may_share, is_small_gpu=is_small_gpu(config))
    spec.speculator_options = (spec.speculator_options or {}) | {_SHAPE: asdict(shape)}
    spec.num_speculative_tokens = shape.nodes

    if is_recurrent(model):
        fit_blocks(config)
    limit_graphs(config, shape.sizes[0] + 1, shape.is_small_gpu)
    logger.info(
        "graft: %s trees of %s nodes, depth %d, %s scores.",
        shape.builder,
        f"up to {shape.nodes}" if shape.is_auto else shape.nodes,
        shape.depth,
        "tuned" if shape.is_tuned else "drafter",
    )


def add_lookup_drafter(config: VllmConfig) -> None:
    """With no draft model, the drafts come from the request's own text."""
    from vllm.config import SpeculativeConfig  # which imports the speculators' configurations

    config.speculative_config = SpeculativeConfig(
        method="graft_tree_lookup",
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def decode_graphs(config: VllmConfig, widest: int) -> dict[int, int]:
    """Every size of --nodes auto gets CUDA graphs of its own.

    The dict maps rows per request to the largest batch. `widest` is those rows at N nodes.
    """
    spec = config.speculative_config
    if not has_shape(spec) or not (shape := shape_of(spec)).is_auto:
        return {}
    most, sizes = config.scheduler_config.max_num_seqs, shape.sizes
    if config.additional_config["graft"].get("control"):  # which can ask for the chain
        sizes = sorted({*sizes, shape.chain_nodes})
    return {widest - shape.nodes + nodes: min(most, GRAPH_TOKENS // (nodes + 1)) for nodes in sizes}


def _why_not_auto(config: VllmConfig, is_foreign: bool) -> str | None:
    if config.speculative_config.uses_dynamic_speculative_decoding():
        return "num_speculative_tokens_per_batch_size"
    if ranks_schedule_alone(config):
        return "external_launcher on several GPUs"
    if is_foreign and ranks_step_together(config):  # it would draft to each rank's own size
        return "this drafter on a MoE's data-parallel ranks"
    return None


def drafter_config(config: VllmConfig) -> VllmConfig:
    """The drafter sees the configuration of a stock chain of depth K."""
    spec = copy.copy(config.speculative_config)
    spec.num_speculative_tokens = shape_of(spec).depth
    spec.custom_method = spec.speculator_options = None
    spec.num_speculative_tokens_per_batch_size = None
    config = copy.copy(config)
    config.speculative_config = spec
    return config


def layers_config(config: VllmConfig) -> VllmConfig:
    """The drafter's layers are built from this configuration.

    A block drafter's layers take their block's size from the number of drafts, which must be K.
    The layers of any other drafter get all N + 1 rows of a tree in its first pass.
    """
    spec = config.speculative_config
    is_block = spec is not None and isinstance(spec.speculator_config, _BlockTreeConfig)
    return drafter_config(config) if is_block else config


def why_no_adapter(spec: SpeculativeConfig) -> str | None:
    """Only vLLM's own speculator can run a drafter for which the result names a reason."""
    if hasattr(spec.speculator_config, "builders"):
        return None
    if _method_for(spec) is None:
        kind = type(spec.speculator_config).__name__.removesuffix("SpeculatorConfig")
        return f"a drafter of the kind {kind}"
    return why_unfit(spec)


def _method_for(spec: SpeculativeConfig) -> str | None:
    # Compared exactly: a subclass may draft by another route.
    stock = type(spec.speculator_config)
    for name, config_class in _METHODS.items():
        if stock in config_class.__bases__ and config_class is not LookupTreeConfig:
            return name
    return None
