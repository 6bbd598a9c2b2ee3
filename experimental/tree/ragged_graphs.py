"""Lets the CUDA graphs for equal trees take unequal ones, where no graph serves any batch.

Such a graph's kernels read each request's rows from the device. Only the rows of the largest tree
are fixed in it. So it is captured with room for a larger tree, and picked by the trees' mean size.

Uses vllm.v1.worker.gpu.cudagraph_utils.BatchExecutionDescriptor
Mirrors vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.dispatch
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from .drafters.speculator import ChainTreeSpeculator
from .sizing import room_for
from .sizing.ragged import RaggedTrees

_Pick = Callable[..., BatchExecutionDescriptor]


class RaggedGraphs:
    """Make this before any graph is captured."""

    def __init__(self, runner: GPUModelRunner, ragged: RaggedTrees) -> None:
        self.ragged, drafter = ragged, runner.speculator
        self.mean = 0  # nodes, if the target's graph in this step was picked by that
        self.target = _make_room(runner.cudagraph_manager, drafter.shape.nodes, 1)
        runner.cudagraph_manager.dispatch = self._pick_for_target
        if isinstance(drafter, ChainTreeSpeculator):  # whose first pass has the target's rows
            graphs, self.added_rows = drafter.prefill_cudagraph_manager, drafter.first_pass_rows
            self.drafter = _make_room(graphs, drafter.shape.nodes, self.added_rows)
            graphs.dispatch = self._pick_for_drafter

    def _pick_for_target(
        self, num_reqs: int, num_tokens: int, uniform_token_count: int | None, **limits: Any
    ) -> BatchExecutionDescriptor:
        mean, self.ragged.exact_mean = self.ragged.exact_mean, 0
        # vLLM gives no longest request for a batch with a prefill.
        is_unequal = mean and uniform_token_count is None and limits.get("max_query_len")
        rows = mean + 1 if is_unequal else uniform_token_count
        graph = self.target(num_reqs, num_tokens, rows, **limits)
        self.mean = mean if is_unequal and graph.cg_mode == CUDAGraphMode.FULL else 0
        return graph

    def _pick_for_drafter(
        self, num_reqs: int, num_tokens: int, uniform_token_count: int | None, **limits: Any
    ) -> BatchExecutionDescriptor:
        rows = self.mean + self.added_rows if self.mean else uniform_token_count
        limits["max_query_len"] = rows  # its graph has as much room as the target's
        return self.drafter(num_reqs, num_tokens, rows, **limits)


def _make_room(manager: CudaGraphManager, most_nodes: int, added_rows: int) -> _Pick:
    """Returns the manager's own way to pick a graph."""

    def with_room(graph: BatchExecutionDescriptor) -> BatchExecutionDescriptor:
        nodes = (graph.uniform_token_count or 0) - added_rows
        if nodes < 1 or graph.num_reqs == 1:
            return graph
        return replace(graph, max_query_len=min(room_for(nodes), most_nodes) + added_rows)

    captured = manager._capture_descs.get(CUDAGraphMode.FULL, [])
    for graphs in (captured, *manager._decode_descs.values()):
        graphs[:] = map(with_room, graphs)
    pick: _Pick = manager.dispatch
    return pick
