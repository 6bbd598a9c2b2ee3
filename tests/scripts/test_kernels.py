"""The kernel benchmarks call graft's kernels as those are today. Nothing is timed."""

import importlib

import pytest
import torch

from scripts.bench.kernels import timer

LOADS = {
    "attention": {"batch": 2, "rows": 8, "context": 40},
    "mla": {"batch": 2, "rows": 8, "context": 40},
    "topk": {"phase": "decode", "rows": 1, "length": 8192},
    "recurrent": {"model": "Qwen3.5", "batch": 1, "rows": 16},
    "stages": {"nodes": 15, "temperature": 1.0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOADS)
def test_each_kernel_benchmark_gives_a_figure_for_each_column(name, device):
    with device:
        figures = importlib.import_module(f"scripts.bench.kernels.{name}").measure(**LOADS[name])
    assert len(figures) > 1 and min(figures.values()) > 0


def test_a_kernel_that_disagrees_with_the_first_stops_the_comparison(monkeypatch):
    monkeypatch.setattr(timer, "microseconds_a_call", lambda work, calls: work(calls - 1))
    caches, output = torch.tensor([[1.0], [2.0]]), torch.zeros(1)
    kernels = {"stock": output.copy_, "same": output.copy_}
    assert list(timer.compare(kernels, caches, output, 2)) == ["stock", "same"]
    with pytest.raises(AssertionError, match="not close"):
        timer.compare(kernels | {"other": output.add_}, caches, output, 2)
