"""A drafter that drafts branches runs tree attention in its own layers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention

from ...layers.attention.portable import TritonBackend
from ...layers.rows import TreeRows
from ...trees import Trees
from .attention.kind import attend, describe
from .mla.kind import attend_latent, describe_latent


def tree_attention_for(
    layer: Attention | MLAAttention, trees: Trees, dtype: torch.dtype
) -> Callable[[Tensor, Tensor, TreeRows], None]:
    """The returned function takes a query, an output and their rows. The layer needs its cache."""
    if isinstance(layer, MLAAttention):
        backend = TritonBackend(describe_latent(layer, dtype), trees)
        return functools.partial(attend_latent, layer, backend, plan=None)
    return functools.partial(attend, layer, TritonBackend(describe(layer), trees), plan=None)
