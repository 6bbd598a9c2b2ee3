"""The Triton backend runs every layer on every GPU. The faster backends extend it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .backend import Backend, Inputs, LayerSpec
from .kernel import attention_kernel
from .plan import WorkList, make_plan, most_parts
from .splits import Partials, merge, merge_planned, num_sms_of, pad_head, splits_to_fill


class Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int  # the block table takes every other one, so 3 and 5 hold 2 and 3 tiles of keys
    warps: int = 4


_FOR_NODES_ALONE = Tiling(16, 16, 1)
# On Hopper, Triton 3.6 gives wrong products for values that are narrower than this and the keys.
_SWIZZLE = 64


def _tiling_on_a_gpu(spec: LayerSpec) -> Tiling:
    properties: Any = torch.cuda.get_device_properties(spec.device)
    is_roomy = properties.shared_memory_per_block_optin > 200_000
    width = pad_head(max(spec.head_size, spec.value_size))
    head_bytes = width * spec.dtype.itemsize
    if spec.rope_dim and is_roomy and head_bytes <= 1024:
        return Tiling(32, 32, 5, warps=8)
    if width > 256:
        return Tiling(16, 32 if is_roomy and head_bytes <= 1024 else 16, 3, warps=8)
    keys = 64 if head_bytes <= 256 else 32
    return Tiling(64, keys, 5 if is_roomy and head_bytes <= 512 else 3)


def _has_e4m3(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor) >= (8, 9)


class TritonBackend(Backend):
    def __init__(self, spec: LayerSpec, trees: Trees, num_splits: int | None = None) -> None:
        super().__init__(spec, trees, num_splits)
        is_cuda = spec.device.type == "cuda"
        self.tiling = _tiling_on_a_gpu(spec) if is_cuda else None
        self.num_sms = num_sms_of(spec.device) if is_cuda else 0
        self.stored_as = spec.cache_dtype
        if is_cuda and self.stored_as == torch.float8_e4m3fn and not _has_e4m3(spec.device):
            self.stored_as = torch.uint8
        self.constants = {
            "SCALE": spec.scale,
            "SOFT_CAP": float(spec.soft_cap),
            "WINDOW": spec.sliding_window or 0,
            "CHUNK": spec.chunk_size or 0,
            "SIZE": trees.size,
            "WORDS": trees.ancestors.shape[2],
            "KV_HEADS": spec.num_kv_heads,
            "GROUP": spec.group,
            "HEAD": spec.head_size,
            "PADDED_HEAD": pad_head(spec.head_size),
            "HEAD_V": spec.value_size,
            "PADDED_HEAD_V": max(
                pad_head(spec.value_size), min(pad_head(spec.head_size), _SWIZZLE)
            ),
            "ROPE_DIM": spec.rope_dim,
            "SCALED_BY_TOKEN": spec.is_scaled_by_token,
            "PAGE": spec.block_size,
        }

    @staticmethod
    def supports(spec: LayerSpec) -> bool:
        return True

    def plan(self, rows: TreeRows) -> Any:
        if not rows.is_on_device:
            return None
        sizes = (self._tiling(rows).queries, self._places(rows))
        return make_plan(rows, self.trees, self.spec, *sizes)

    def run(self, inputs: Inputs, rows: TreeRows, plan: WorkList | None) -> None:
        tiling = self._tiling(rows)
        if plan:
            parts = most_parts(self.spec, tiling.queries, self._places(rows))
            partials = Partials.of_size(inputs.output, parts)
            self._launch(inputs, rows, tiling, partials, 0, work=plan.work)
            merge_planned(partials, inputs.output, plan.merges, plan.num_merges)
            return
        splits = self.num_splits or splits_to_fill(
            2 * self.num_sms, self.busy_programs(rows, tiling.queries)
        )
        partials = Partials.allocate(inputs.output[: len(inputs.query)], splits)
        self._launch(inputs, rows, tiling, partials, splits)
        merge(partials, inputs.output, splits)

    def add_nodes(self, inputs: Inputs, rows: TreeRows, lse: Tensor) -> None:
        """Each node's own path is added to a plain layer's output for the context and the root.

        `lse` is [heads, rows], that output's log-sum-exp.
        """
        assert self.spec.is_plain
        self._launch(inputs, rows, _FOR_NODES_ALONE, Partials.allocate(inputs.query, 1), 1, lse=lse)

    def busy_programs(self, rows: TreeRows, tile: int) -> int:
        """The count is of the programs that have work in one split, at `tile` queries each."""
        tiles = cdiv(rows.mean_query_len * self.spec.group, tile)
        return tiles * self.spec.num_kv_heads * len(rows.seq_lens)

    def _tiling(self, rows: TreeRows) -> Tiling:
        if self.tiling:
            return self.tiling
        queries = next_power_of_2(rows.max_query_len * self.spec.group)
        return Tiling(min(512, max(16, queries)), 128, 1)  # the interpreter is slow for each tile

    def _places(self, rows: TreeRows) -> int:
        """The GPU is full with this many programs for each KV head."""
        if self.num_splits:
            return self.num_splits * len(rows.seq_lens)
        return 2 * self.num_sms // self.spec.num_kv_heads

    def _launch(
        self,
        inputs: Inputs,
        rows: TreeRows,
        tiling: Tiling,
        partials: Partials,
        splits: int,
        work: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        (query, cache, output, q_pe), spec, trees = inputs, self.spec, self.trees
        assert query.stride(2) == cache.stride(3) == rows.block_table.stride(1) == 1
        assert output.is_contiguous() and query.shape[1:] == (spec.num_heads, spec.head_size)
        assert not (rows.has_sequences and spec.is_local)
        scales = tuple(spec.scales or ())[: 3 if query.dtype == torch.float8_e4m3fn else 2]
        if work is None:
            tiles = cdiv(rows.max_query_len * spec.group, tiling.queries)
            grid = (tiles, spec.num_kv_heads * splits, len(rows.seq_lens))
        else:
            grid = (spec.num_kv_heads, len(work), 1)
        attention_kernel[grid](
            output,
            *partials,
            query,
            () if q_pe is None else (q_pe, *q_pe.stride()[:2]),
            cache.view(self.stored_as) if self.stored_as else cache,
            spec.sinks,
            scales,
            tuple(each.stride(0) for each in scales),
            rows.block_table,
            rows.query_start_loc,
            rows.seq_lens,
            trees.idx_mapping,
            trees.depths,
            trees.ancestors,
            *query.stride()[:2],
            *cache.stride()[:3],
            rows.block_table.stride(0),
            splits,
            rows.first_node,
            work,
            lse,
            0 if lse is None else lse.stride(0),
            trees.num_trees if rows.has_sequences else None,
            **self.constants,
            BLOCK_Q=tiling.queries,
            BLOCK_K=tiling.keys,
            num_stages=tiling.stages,
            num_warps=tiling.warps,
        )
