"""A CUDA graph is captured with the layout that its descriptor implies."""

from types import SimpleNamespace

import pytest
from vllm.config import CUDAGraphMode

from graft.experimental.tree.batch import NO_TREES, Layout

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ((FULL, 8, 8, 1), NO_TREES),
        ((FULL, 32, 4, 8), Layout(4, 4, 32, 8)),
        ((FULL, 32, 4, 8, 32), Layout(4, 4, 32, 32)),
        ((FULL, 1, 1), Layout(1, 1, 1, 64, is_on_device=True)),
        ((FULL, 256, 16), Layout(16, 16, 256, 64, is_on_device=True)),
        ((FULL, 256, 16, None, 64), Layout(16, 16, 256, 64, None, True, is_trees_alone=True)),
        ((PIECEWISE, 16, None), NO_TREES),
        ((PIECEWISE, 32, None), Layout(16, 16, 32, 2)),  # and not many short prefills
        ((PIECEWISE, 2048, None), NO_TREES),
    ],
)
def test_each_kind_of_graph(device, graph, expected):
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

    from graft.experimental.tree.adapters.graphs import TargetGraphs

    forward = SimpleNamespace(trees=SimpleNamespace(size=64))
    manager = SimpleNamespace(forward=forward, added_rows=1, max_num_reqs=16)
    assert TargetGraphs.layout_of(manager, BatchExecutionDescriptor(*graph)) == expected
