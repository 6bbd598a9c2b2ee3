"""Turns vLLM's configuration for a chain into one for a tree.

vLLM has one number, num_speculative_tokens, for both the tokens drafted and the tokens verified.
The engine gets the nodes N there. The drafter gets a copy that still holds its depth K.
"""

from __future__ import annotations

import copy
from dataclasses import asdict
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from graft.errors import GraftError
from graft.settings import Settings

from .shape import Shape

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger("vllm.graft.tree")

# vLLM's own default of 512 would leave a 63-node tree without graphs from 9 requests on.
_DECODE_GRAPH_TOKENS = 2048


def shape_of(spec: SpeculativeConfig) -> Shape:
    return Shape(**spec.speculator_options)


class DFlashTreeConfig(DFlashSpeculatorConfig):
    speculator_class = f"{__package__}.speculator.DFlashTreeSpeculator"
    builders = ("best-first", "star")

    @property
    def num_query_tokens(self) -> int:
        return shape_of(self.spec_config).depth + (0 if self.sample_from_anchor else 1)


class StandaloneTreeConfig(StandaloneARSpeculatorConfig):
    speculator_class = f"{__package__}.speculator.StandaloneTreeSpeculator"
    # Its scores hold only along its own chain, so side nodes must be leaves.
    builders = ("star",)

    @property
    def num_lookahead_tokens(self) -> int:
        return shape_of(self.spec_config).depth


_METHODS: dict[str, type[DFlashTreeConfig | StandaloneTreeConfig]] = {
    "graft_tree_dflash": DFlashTreeConfig,
    "graft_tree_draft_model": StandaloneTreeConfig,
}


def register_methods() -> None:
    for name, config_class in _METHODS.items():
        register_speculative_method(name, config_class)


def turn_chain_into_tree(config: VllmConfig, settings: Settings) -> None:
    spec = config.speculative_config
    shape = Shape.of(settings, depth=spec.num_speculative_tokens)
    if shape.nodes >= config.scheduler_config.max_num_batched_tokens:
        raise GraftError(
            f"A tree of {shape.nodes} nodes and its root do not fit in a step. Raise "
            "--max-num-batched-tokens, or lower --nodes."
        )
    spec.custom_method = _method_for(spec, shape)
    spec.speculator_options = asdict(shape)
    spec.num_speculative_tokens = shape.nodes

    graphs = config.compilation_config
    chosen_by_user = (
        graphs.max_decode_cudagraph_capture_requests,
        graphs.decode_cudagraph_capture_request_sizes,
        graphs.max_cudagraph_capture_size,
        graphs.cudagraph_capture_sizes,
    )
    if all(value is None for value in chosen_by_user):
        graphs.max_decode_cudagraph_capture_requests = _DECODE_GRAPH_TOKENS // (shape.nodes + 1)
    logger.info("graft: %s trees of %d nodes, depth %d.", shape.builder, shape.nodes, shape.depth)


def drafter_config(config: VllmConfig) -> VllmConfig:
    """The configuration as the drafter sees it: a stock chain of depth K."""
    spec = copy.copy(config.speculative_config)
    spec.num_speculative_tokens = shape_of(spec).depth
    spec.custom_method = spec.speculator_options = None
    spec.num_speculative_tokens_per_batch_size = None
    config = copy.copy(config)
    config.speculative_config = spec
    return config


def _method_for(spec: SpeculativeConfig, shape: Shape) -> str:
    # Compared exactly: a subclass such as DFlash2's drafts by another route.
    stock = type(spec.speculator_config)
    for name, config_class in _METHODS.items():
        if config_class.__base__ is stock:
            if shape.builder not in config_class.builders:
                raise GraftError(
                    f"A {spec.method} drafter cannot score a {shape.builder} tree. Use --tree "
                    f"{config_class.builders[0]}."
                )
            return name
    raise GraftError(
        f"Trees need a DFlash drafter or a standalone draft model, and {spec.model} is "
        f"{stock.__name__.removesuffix('SpeculatorConfig')}. Leave out --tree to get a chain."
    )
