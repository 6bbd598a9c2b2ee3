"""The shape's builder is made here, with trees of the size that the model runner needs."""

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..builders.best_first import BestFirstBuilder
from ..builders.branches import BranchesBuilder
from ..builders.builder import Builder
from ..builders.chain import ChainBuilder
from ..builders.star import StarBuilder
from ..builders.tuned import TunedBuilder
from ..shape import Shape
from ..trees import Trees

_UNTUNED: dict[str, type[Builder]] = {
    "best-first": BestFirstBuilder,
    "branches": BranchesBuilder,
    "path": ChainBuilder,
    "star": StarBuilder,
}


def make_builder(shape: Shape, runner: GPUModelRunner) -> Builder:
    trees = Trees.allocate(runner.max_num_reqs, shape.nodes, shape.max_depth, runner.device)
    if shape.is_path:  # for a request that is padded with drafts before it has any
        trees.parents[:, 1:] = torch.arange(shape.nodes)
    if not shape.is_calibrated:
        return _UNTUNED[shape.builder](shape, trees)
    gpu_bytes = current_platform.get_device_total_memory()
    return TunedBuilder(shape, trees, runner.vocab_size, runner.max_model_len, gpu_bytes)
