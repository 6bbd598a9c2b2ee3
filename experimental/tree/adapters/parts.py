"""Trees replace these objects of vLLM's worker. A patch asks for each where vLLM makes its own.

Each function takes the object's owner and vLLM's own object. The keys are the attributes' names.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.utils import AttentionGroup

from .forward import TreeForward
from .grammar.worker import MaskReceiver
from .graphs import TargetGraphs, graph_mode
from .layers.recurrent.kind import AlreadyCommitted
from .pipeline import TreeStage
from .runner import TreeRunner
from .sampler import TreeSampler


def forward_of(runner: GPUModelRunner) -> TreeForward:
    return (TreeRunner if runner.is_last_pp_rank else TreeStage).of(runner)


def _draft_tokens_handler(runner: GPUModelRunner, stock: object) -> object:
    return TreeRunner.of(runner).sender if runner.is_last_pp_rank else stock


def _rejection_sampler(runner: GPUModelRunner, stock: RejectionSampler) -> TreeSampler:
    return TreeSampler(stock.sampler, runner.vllm_config, TreeRunner.of(runner))


def _structured_outputs_worker(runner: GPUModelRunner, stock: object) -> MaskReceiver:
    trees = TreeRunner.of(runner)
    return MaskReceiver(trees.apply_masks, trees.trees)


def _attn_groups(
    runner: GPUModelRunner, stock: list[list[AttentionGroup]]
) -> list[list[AttentionGroup]]:
    return forward_of(runner).take_layers(stock)


def _cudagraph_manager(runner: GPUModelRunner, stock: ModelCudaGraphManager) -> TargetGraphs:
    return TargetGraphs(forward_of(runner), graph_mode(runner, stock.cudagraph_mode), runner)


PARTS: dict[str, Callable[[Any, Any], Any]] = {
    "attn_groups": _attn_groups,
    "cudagraph_manager": _cudagraph_manager,
    "draft_tokens_handler": _draft_tokens_handler,
    "recoverssm": lambda model_state, stock: AlreadyCommitted(),
    "rejection_sampler": _rejection_sampler,
    "structured_outputs_worker": _structured_outputs_worker,
}
