"""The configuration of each drafter that runs once a token. Extend one, and name a speculator."""

from ..config import (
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
