"""Gives steps that hold both trees and prefills a whole CUDA graph, where the backend allows it.

vLLM's default cuts such a step's graph at every attention layer. The CPU then takes several times
as long as the GPU, and on a busy server most steps hold a prefill. In vLLM's mode FULL, a graph
takes any batch up to its number of tokens, so it also serves trees of unequal sizes.

Uses vllm.v1.worker.gpu.cudagraph_utils.BatchExecutionDescriptor
Mirrors vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager._init_candidates
"""

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from .config import shape_of

logger = init_logger("vllm.graft.tree")

_MOST_EQUAL = 64  # requests. In larger batches the shared graphs' idle kernels hardly count.


def share_graphs(runner: GPUModelRunner) -> None:
    """Call this before any graph is captured."""
    config, mode = runner.vllm_config, CUDAGraphMode.FULL
    if _may_choose(runner):
        logger.info_once("graft: cudagraph_mode is FULL, so steps with a prefill get whole graphs.")
        runner.compilation_config.cudagraph_mode = mode
        rows = config.get_decode_cudagraph_query_lens(runner.decode_query_len)
        runner.cudagraph_manager = ModelCudaGraphManager(
            config, runner.device, mode, rows, runner.lora_capture_cases
        )
        runner.speculator.init_cudagraph_manager(mode)
    add_decode_graphs(runner.cudagraph_manager)


def _may_choose(runner: GPUModelRunner) -> bool:
    is_default = runner.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    # A model that takes images may decide in Python what a prefill needs, which a graph would fix.
    is_text = not runner.model_config.supports_multimodal_inputs
    if not (is_default and is_text and shape_of(runner.speculative_config).may_share_graphs):
        return False
    supports = [get_attn_cg_support(runner.attn_groups, runner.vllm_config)]
    if isinstance(runner.speculator, DraftModelSpeculator):
        supports.append(runner.speculator.attn_cg_support)
    return all(each.min_cg_support == AttentionCGSupport.ALWAYS for each in supports)


def add_decode_graphs(manager: CudaGraphManager) -> None:
    """In mode FULL, vLLM has no graphs for batches of equal requests, which need fewer kernels."""
    mode = CUDAGraphMode.FULL
    if manager.cudagraph_mode == mode:
        manager.decode_max_reqs = fewer(manager.decode_max_reqs)
        shared = manager._capture_descs.pop(mode, [])
        manager.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        manager._init_candidates()
        manager.cudagraph_mode = mode
        # The largest first, so that the rest reuse its memory.
        both = shared + manager._capture_descs.get(mode, [])
        manager._capture_descs[mode] = sorted(both, key=lambda each: -each.num_tokens)


def fewer(graphs: dict[int, int]) -> dict[int, int]:
    """Thins out the sizes of `--nodes auto`, given as the most requests by the rows of each.

    Between the smallest and the largest size, several requests get unequal trees.
    """
    if len(graphs) == 1:
        return graphs
    ends = (min(graphs), max(graphs))
    return {rows: min(most, _MOST_EQUAL) if rows in ends else 1 for rows, most in graphs.items()}
