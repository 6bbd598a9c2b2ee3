"""Config classes for drafters that run once per token. Subclass one, and set `speculator_class`."""

from ..adapters.config import (
    EagleTreeConfig,
    Gemma4TreeConfig,
    MTPTreeConfig,
    StandaloneTreeConfig,
    shape_of,
)
from ..shape import DEFAULT_WIDTH

__all__ = [
    "DEFAULT_WIDTH",
    "EagleTreeConfig",
    "Gemma4TreeConfig",
    "MTPTreeConfig",
    "StandaloneTreeConfig",
    "shape_of",
]
