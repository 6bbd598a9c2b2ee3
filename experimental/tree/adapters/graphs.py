"""These managers capture and pick the CUDA graphs of the passes that take a tree's rows.

vLLM's default cuts the graph of a step with a prefill at every attention layer. The CPU then takes
several times as long as the GPU, and on a busy server most steps hold a prefill. In vLLM's mode
FULL a graph takes any batch up to its number of tokens, so it also serves trees that share rows.
Each kind of kernel takes 10 to 16 µs a layer on an H100 even if it has no request. So the small
graphs have twins for trees alone, and those of a busy server have twins for no trees.

Where that mode is not to be had, the graphs for equal trees serve those too. Their kernels read
each request's rows from the device, and only the largest tree's are fixed. So they are captured
with room for a larger tree, and picked by the trees' mean size.

Uses vllm.v1.worker.gpu.cudagraph_utils.BatchExecutionDescriptor
Mirrors vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager._init_candidates
Mirrors vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.dispatch
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import AttentionCGSupportInfo, get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from graft.engine.graph_limits import ranks_step_together

from ..batch import NO_TREES, Layout
from ..rounding import cdiv
from ..sizing.sizer import room_for
from .choice import takes_whole_trees
from .config import shape_of, why_no_adapter
from .layers.mla import prefills
from .layers.recurrent.config import is_recurrent
from .support import why_not_shared

if TYPE_CHECKING:
    from .forward import TreeForward

logger = init_logger("vllm.graft.tree")

_MOST_EQUAL = 64  # requests. Larger batches seldom have the largest trees, or no prefill.
_LEAST_PIECE = 128  # tokens. A smaller step is seldom too large for a shared graph, and is padded.
_MOST_TWIN = 512  # tokens. In larger steps the idle kernels hardly count.
_Forward = Callable[[CUDAGraphMode], None]


class _NoTrees(BatchExecutionDescriptor):
    """This twin of a shared graph has only vLLM's kernels. Its class sets it apart as a key."""


def graph_support(runner: GPUModelRunner, stock: AttentionCGSupportInfo) -> AttentionCGSupportInfo:
    """With trees, MLA and recurrent layers take any batch in a graph, if vLLM's take decodes."""
    takes_decodes = stock.min_cg_support.value >= AttentionCGSupport.UNIFORM_BATCH.value
    if not takes_decodes or ranks_step_together(runner.vllm_config) or why_not_shared(runner):
        return stock
    return get_attn_cg_support(runner.attn_groups, runner.vllm_config)


def graph_mode(runner: GPUModelRunner, resolved: CUDAGraphMode) -> CUDAGraphMode:
    """The mode becomes FULL where the user left it open and every backend allows it."""
    is_default = resolved == CUDAGraphMode.FULL_AND_PIECEWISE
    shape = shape_of(runner.speculative_config)
    if not (is_default and shape.may_share_graphs) or why_not_shared(runner):
        return resolved
    if shape.is_path and not takes_whole_trees(runner.vllm_config):  # it may never have run so
        return resolved
    drafter = runner.speculator
    has_layers = isinstance(drafter, DraftModelSpeculator)
    if has_layers and why_no_adapter(runner.speculative_config):  # it would not pad as we do
        return resolved
    if runner.model_config.use_mla and not prefills.are_fast(runner):
        return resolved
    supports = [get_attn_cg_support(runner.attn_groups, runner.vllm_config)]
    if has_layers and not isinstance(drafter, MTPSpeculator):  # which takes the target's metadata
        supports.append(drafter.attn_cg_support)
    if any(each.min_cg_support != AttentionCGSupport.ALWAYS for each in supports):
        return resolved
    logger.info_once("graft: cudagraph_mode is FULL, so steps with a prefill get whole graphs.")
    return CUDAGraphMode.FULL


class _TreeGraphs(CudaGraphManager):
    """A subclass lists it after one of vLLM's managers, whose `capture` then calls this one's."""

    forward: TreeForward
    added_rows: int  # that a request has beside its nodes

    @property
    def is_shared(self) -> bool:
        return bool(self.cudagraph_mode == CUDAGraphMode.FULL)

    @property
    def has_room(self) -> bool:
        """MLA's trees have faster kernels in the graphs for equal trees, so it keeps to those."""
        is_latent = self.is_shared and self.forward.is_latent
        return self.forward.can_share_rows and (is_latent or self.cudagraph_mode.separate_routine())

    def _init_candidates(self) -> None:
        super()._init_candidates()
        if self.is_shared:
            self._add_decode_graphs()
        if self.has_room:
            captured = self._capture_descs.get(CUDAGraphMode.FULL, [])
            for graphs in (captured, *self._decode_descs.values()):
                graphs[:] = map(self._with_room, graphs)

    def _add_decode_graphs(self) -> None:
        """In mode FULL, vLLM has no graphs for equal requests, which need fewer kernels."""
        mode, model = CUDAGraphMode.FULL, self.forward.runner.model_config
        lengths = dict(self.decode_max_reqs)
        if not (model.use_mla or self.forward.shape.is_path):
            lengths = fewer(lengths)
        if is_recurrent(model):  # 0 nodes keep vLLM's own kernels
            lengths[min(lengths)] = self.decode_max_reqs[min(lengths)]
        equal = CudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY,
            lengths,
            self.lora_capture_cases,
        )
        self._decode_descs: dict[Any, list[BatchExecutionDescriptor]] = equal._decode_descs
        both = self._capture_descs.get(mode, []) + equal._capture_descs.get(mode, [])
        # The largest come first, so that the rest reuse their memory.
        self._capture_descs[mode] = sorted(both, key=lambda each: -each.num_tokens)

    def _with_room(self, graph: BatchExecutionDescriptor) -> BatchExecutionDescriptor:
        nodes = (graph.uniform_token_count or 0) - self.added_rows
        if nodes < 1 or graph.num_reqs == 1:
            return graph
        most = min(room_for(nodes), self.forward.shape.nodes)
        return replace(graph, max_query_len=most + self.added_rows)

    def dispatch(
        self,
        num_reqs: int,
        num_tokens: int,
        uniform_token_count: int | None,
        num_active_loras: int,
        max_query_len: int | None = None,
        num_ubatches: int = 1,
    ) -> BatchExecutionDescriptor:
        if self.has_room:
            layout = self.forward.layout
            if (
                layout.mean_nodes
                and layout.num_nodes == layout.mean_nodes * layout.num_reqs
                and (not layout.is_mixed)
            ):
                uniform_token_count = layout.mean_nodes + self.added_rows
                max_query_len = layout.max_query_len - 1 + self.added_rows
            # A standalone drafter gives no longest request, and would so match no graph with room.
            max_query_len = max_query_len or uniform_token_count
        graph = super().dispatch(
            num_reqs, num_tokens, uniform_token_count, num_active_loras, max_query_len, num_ubatches
        )
        if _is_shared(graph) and not self.forward.may_share_graph:
            eager = replace(
                graph, cg_mode=CUDAGraphMode.NONE, num_reqs=num_reqs, num_tokens=num_tokens
            )
            pieces = reversed(self._capture_descs.get(CUDAGraphMode.PIECEWISE, []))
            return next((each for each in pieces if each.num_tokens >= num_tokens), eager)
        return graph

    def capture(
        self,
        create_forward_fn: Callable[[BatchExecutionDescriptor], _Forward],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def with_layout(graph: BatchExecutionDescriptor) -> _Forward:
            layout = self.layout_of(graph)
            with self.forward.capturing(layout):
                forward = create_forward_fn(graph)

            def run(mode: CUDAGraphMode) -> None:
                with self.forward.capturing(layout):
                    forward(mode)

            return run

        super().capture(with_layout, *args, **kwargs)

    def layout_of(self, graph: BatchExecutionDescriptor) -> Layout:
        """Every batch that replays this graph has this layout, but for padding."""
        requests, tokens = graph.dummy_num_reqs(self.max_num_reqs), graph.num_tokens
        rows, size = graph.uniform_token_count, self.forward.trees.size
        if graph.cg_mode != CUDAGraphMode.FULL:
            # Attention runs between the pieces, so any layout would do. As prefills, a thousand
            # short requests would take gigabytes for their states, which no profile has counted.
            rows = cdiv(tokens, requests)
            return Layout(requests, requests, tokens, rows) if 1 < rows <= size else NO_TREES
        if _is_shared(graph):
            is_twin = graph.max_query_len is not None
            return Layout(
                requests, requests, tokens, size, is_on_device=True, is_trees_alone=is_twin
            )
        if rows is None or rows <= self.added_rows:
            return NO_TREES
        return Layout(requests, requests, tokens, graph.max_query_len or rows)


class TargetGraphs(ModelCudaGraphManager, _TreeGraphs):
    def __init__(self, forward: TreeForward, mode: CUDAGraphMode, runner: GPUModelRunner) -> None:
        self.forward, self.added_rows, config = forward, 1, runner.vllm_config
        lengths = config.get_decode_cudagraph_query_lens(runner.decode_query_len)
        super().__init__(config, runner.device, mode, lengths, runner.lora_capture_cases)
        if self.is_shared and runner.model_config.use_mla and forward.shape.may_share_graphs:
            self._add_pieces()
        self.twins: dict[BatchExecutionDescriptor, BatchExecutionDescriptor] = {}
        self.plain_twins: dict[BatchExecutionDescriptor, BatchExecutionDescriptor] = {}
        if self.is_shared and forward.can_share_rows and not self.has_room:
            self._add_twins()

    def _add_twins(self) -> None:
        graphs, size = self._capture_descs.get(CUDAGraphMode.FULL, []), self.forward.trees.size
        is_busy = self.max_num_reqs > _MOST_EQUAL
        # vLLM's recurrent kernels take no mixed batch in a graph.
        has_plain = is_busy and not is_recurrent(self.vllm_config.model_config)
        for graph in filter(_is_shared, graphs):
            if _has_twin(graph.num_tokens) and graph.num_tokens <= graph.num_reqs * size:
                self.twins[graph] = replace(graph, max_query_len=size)
            if has_plain and _MOST_EQUAL < graph.num_tokens <= _MOST_TWIN:
                self.plain_twins[graph] = _NoTrees(**vars(graph))
        graphs += [*self.twins.values(), *self.plain_twins.values()]
        graphs.sort(key=lambda each: -each.num_tokens)

    def _add_pieces(self) -> None:
        """An MLA prefill that is too large for a shared graph gets vLLM's default in its place."""
        mode = CUDAGraphMode.PIECEWISE
        pieces = CudaGraphManager(self.vllm_config, self.device, mode, self.decode_max_reqs)
        self.use_breakable_cg = pieces.use_breakable_cg
        sizes = pieces._capture_descs.get(mode, [])
        self._capture_descs[mode] = [each for each in sizes if each.num_tokens >= _LEAST_PIECE]

    def dispatch(self, *args: Any, **kwargs: Any) -> BatchExecutionDescriptor:
        graph = super().dispatch(*args, **kwargs)
        layout = self.forward.layout
        if not (self.forward.is_timing or (layout.num_trees and layout.is_mixed)):
            graph = (self.twins if layout.num_trees else self.plain_twins).get(graph, graph)
        self.forward.see_graph(_is_shared(graph), graph.num_tokens if _is_open(graph) else None)
        if self.forward.is_timing:
            self.forward.layout = self.layout_of(graph)
        return graph

    def run_fullgraph(self, graph: BatchExecutionDescriptor) -> Any:
        if self.forward.is_timing:  # vLLM marks dummy rows as padding, which reads no expert
            self.forward.runner.input_buffers.is_padding.zero_()
        return super().run_fullgraph(graph)


class FirstPassGraphs(SpeculatorCudaGraphManager, _TreeGraphs):
    """A drafter's first pass has the target's rows. It may share its metadata, so it pads alike."""

    def __init__(
        self,
        forward: TreeForward,
        config: VllmConfig,  # the drafter's view
        device: torch.device,
        mode: CUDAGraphMode,
        added_rows: int,
    ) -> None:
        self.forward, self.added_rows = forward, added_rows
        rows = forward.shape.nodes + added_rows
        lengths = forward.runner.vllm_config.get_decode_cudagraph_query_lens(rows)
        super().__init__(config, device, mode, lengths)


def _is_open(graph: BatchExecutionDescriptor) -> bool:
    """An open graph is whole, and its requests may have any numbers of rows."""
    return bool(graph.cg_mode == CUDAGraphMode.FULL) and graph.uniform_token_count is None


def _is_shared(graph: BatchExecutionDescriptor) -> bool:
    """A shared graph serves any batch of up to its tokens, with trees or without."""
    return _is_open(graph) and not isinstance(graph, _NoTrees)


def _has_twin(tokens: int) -> bool:
    """Each graph adds to the boot, and a product of matrices takes its rows in tiles anyway."""
    spacing = 1 if tokens <= 32 else 16 if tokens <= 128 else 32
    return 4 <= tokens <= _MOST_TWIN and tokens % spacing == 0


def fewer(graphs: Mapping[int, int]) -> dict[int, int]:
    """Only the smallest and largest size of `--nodes auto` keep graphs for several requests.

    Between those, the trees of several requests share their rows. `graphs` maps rows per request to
    the largest batch.
    """
    if len(graphs) == 1:
        return dict(graphs)
    ends = (min(graphs), max(graphs))
    return {rows: min(most, _MOST_EQUAL) if rows in ends else 1 for rows, most in graphs.items()}
