"""A backend computes one layer's attention over trees. Each layer gets its own at boot."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...trees import Trees
from ..rows import TreeRows


class Scales(NamedTuple):
    """An fp8 cache's values are multiplied by these. Each is [KV heads]."""

    v: Tensor
    k: Tensor
    q: Tensor  # applies only to a query in fp8


@dataclass(frozen=True)
class LayerSpec:
    """These facts about an attention layer hold from boot on."""

    device: torch.device
    dtype: torch.dtype  # of the output
    num_heads: int
    num_kv_heads: int
    head_size: int  # with MLA, the latent's
    block_size: int
    scale: float
    rope_dim: int = 0  # with MLA, a power of 2: the width of `q_pe`
    sliding_window: int | None = None  # counts depth, and includes the node itself
    chunk_size: int | None = None  # a node sees no key before the start of its position's chunk
    head_size_v: int | None = None  # if the values have another size than the keys
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # [heads]
    cache_dtype: torch.dtype | None = None  # if the cache holds numbers of 8 bits
    scales: Scales | None = None  # of such a cache. Without these, each token holds its own.

    @property
    def group(self) -> int:
        """A group is the query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def value_size(self) -> int:
        return self.head_size_v or self.head_size

    @property
    def is_scaled_by_token(self) -> bool:
        return self.cache_dtype is not None and self.scales is None

    @property
    def is_local(self) -> bool:
        return bool(self.sliding_window or self.chunk_size)

    @property
    def is_plain(self) -> bool:
        """A plain layer's softmax has no mask, cap, sink or scale of the layer's own."""
        return not (self.is_local or self.soft_cap or self.cache_dtype) and self.sinks is None


class Inputs(NamedTuple):
    query: Tensor  # [rows, heads, head size]
    # [blocks, KV heads, block size, K and V], which holds the nodes already. With MLA, the last
    # axis holds the latent, which is the value and the start of the key, and then `k_pe`.
    cache: Tensor
    output: Tensor  # [rows or more, heads, value size], contiguous
    q_pe: Tensor | None = None  # [rows, heads, rope_dim], with MLA


class Backend(ABC):
    def __init__(self, spec: LayerSpec, trees: Trees, num_splits: int | None = None) -> None:
        """`num_splits` divides each request's keys. By default there are enough to fill the GPU."""
        assert self.supports(spec)
        self.spec, self.trees, self.num_splits = spec, trees, num_splits

    @staticmethod
    @abstractmethod
    def supports(spec: LayerSpec) -> bool:
        """A backend that supports a layer must run any batch for it."""

    @abstractmethod
    def plan(self, rows: TreeRows) -> Any:
        """A plan is made once in a forward pass, for all the layers that share these rows."""

    @abstractmethod
    def run(self, inputs: Inputs, rows: TreeRows, plan: Any) -> None:
        """The backend fills the trees' rows of the output, and with `has_sequences` the rest."""
