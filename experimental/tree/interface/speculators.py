"""A new drafter extends one of these speculators, and may run tree attention in its own layers."""

from ..adapters.drafters.chain import (
    ChainTreeSpeculator,
    EagleTreeSpeculator,
    Gemma4TreeSpeculator,
    MTPTreeSpeculator,
    StandaloneTreeSpeculator,
)
from ..adapters.layers import check_layer
from ..adapters.layers.drafter import tree_attention_for

__all__ = [
    "ChainTreeSpeculator",
    "EagleTreeSpeculator",
    "Gemma4TreeSpeculator",
    "MTPTreeSpeculator",
    "StandaloneTreeSpeculator",
    "check_layer",
    "tree_attention_for",
]
