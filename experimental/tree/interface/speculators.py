"""The speculators to extend, and tree attention for a drafter's own layers."""

from ..drafters.eagle import EagleTreeSpeculator, Gemma4TreeSpeculator, MTPTreeSpeculator
from ..drafters.speculator import ChainTreeSpeculator, StandaloneTreeSpeculator
from ..layers import check_layer
from ..layers.attention.kind import attend
from ..layers.mla.kind import attend_latent

__all__ = [
    "ChainTreeSpeculator",
    "EagleTreeSpeculator",
    "Gemma4TreeSpeculator",
    "MTPTreeSpeculator",
    "StandaloneTreeSpeculator",
    "attend",
    "attend_latent",
    "check_layer",
]
