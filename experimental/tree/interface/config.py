"""A drafter that runs once per token extends one of these, and sets `speculator_class`."""

from ..adapters.config import (
    EagleTreeConfig,
    Gemma4TreeConfig,
    MTPTreeConfig,
    StandaloneTreeConfig,
    shape_of,
)
from ..adapters.graph_limits import ranks_step_together
from ..shape import DEFAULT_WIDTH

__all__ = [
    "DEFAULT_WIDTH",
    "EagleTreeConfig",
    "Gemma4TreeConfig",
    "MTPTreeConfig",
    "StandaloneTreeConfig",
    "ranks_step_together",
    "shape_of",
]
