"""The shape's builder is made here, with tables of the sizes that the model runner needs."""

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from ..builders.best_first import BestFirstBuilder
from ..builders.branches import BranchesBuilder
from ..builders.builder import Builder
from ..builders.chain import ChainBuilder
from ..builders.star import StarBuilder
from ..builders.tuned import TunedBuilder
from ..candidates.successors import Successors
from ..noise import Noise
from ..shape import Shape
from ..trees import Trees

_UNTUNED: dict[str, type[Builder]] = {
    "best-first": BestFirstBuilder,
    "branches": BranchesBuilder,
    "path": ChainBuilder,
    "star": StarBuilder,
}


def make_builder(
    shape: Shape, trees: Trees, runner: GPUModelRunner, temperatures: torch.Tensor
) -> Builder:
    if shape.is_path:  # for a request that is padded with drafts before it has any
        trees.parents[:, 1:] = torch.arange(shape.nodes)
    if not shape.is_calibrated:
        return _UNTUNED[shape.builder](shape, trees)
    successors = None
    if shape.has_successors:
        # vLLM's own seeds move from buffer to buffer, which a CUDA graph cannot follow.
        seeds = torch.zeros_like(temperatures, dtype=torch.int64)
        noise = Noise(
            gumbel_noised_argmax, temperatures, seeds, runner.model_config.use_fp64_gumbel
        )
        successors = Successors.allocate(trees, noise)
    sizes = (runner.vocab_size, runner.max_model_len, current_platform.get_device_total_memory())
    return TunedBuilder(shape, trees, *sizes, successors)
