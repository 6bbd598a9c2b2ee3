"""A drafter that runs once per token extends one of these, and sets `speculator_class`."""

from graft.engine.graph_limits import ranks_step_together

from ..adapters.config import (
    EagleTreeConfig,
    Gemma4TreeConfig,
    MTPTreeConfig,
    StandaloneTreeConfig,
    shape_of,
)
from ..adapters.layers.attention.formats import gets_flashinfer
from ..adapters.layers.pooled import has_pools
from ..shape import DEFAULT_WIDTH

__all__ = [
    "DEFAULT_WIDTH",
    "EagleTreeConfig",
    "Gemma4TreeConfig",
    "MTPTreeConfig",
    "StandaloneTreeConfig",
    "gets_flashinfer",
    "has_pools",
    "ranks_step_together",
    "shape_of",
]
