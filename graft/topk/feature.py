"""--stable-topk routes the indexers of sparse attention through `stable_topk`.

Mirrors vllm.model_executor.layers.indexer_topk.SparseIndexerTopk.forward
Mirrors vllm.model_executor.layers.indexer_topk.SparseIndexerTopk.forward_prefill
Mirrors vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer.dsv41_hopper_sparse_attn_indexer
Mirrors vllm.models.minimax_m3.common.indexer.select_indexer_impl_cls
"""  # noqa: E501

from __future__ import annotations

from typing import TYPE_CHECKING

from graft.engine.limits import uses_monokernel
from graft.engine.state import SelectorState
from graft.errors import GraftError
from graft.experiments import Experiment, StepHooks
from graft.settings import Settings
from graft.topk import MAX_K, stable_topk

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# The models whose every top-k passes through a patch, or is a sort and so repeats as it is.
COVERED = (
    "DeepseekV32ForCausalLM",
    "DeepseekV41ForCausalLM",
    "DeepseekV4ForCausalLM",
    "DeepseekV4ForConditionalGeneration",
    "GlmMoeDsaForCausalLM",
    "Glm5NextForCausalLM",
    "Glm5NextForConditionalGeneration",
    "MiniMaxM3SparseForCausalLM",
    "MiniMaxM3SparseForConditionalGeneration",
    "Qwen4ExpForCausalLM",
    "Qwen4ExpForConditionalGeneration",
)
_V41 = "DeepseekV41ForCausalLM"
_SIGNS = ("index_topk", "index_topk_blocks", "indexer_budget")  # of it, in a config


class StableTopk(Experiment):
    switch = "stable_topk"
    title = "stable top-k"
    run_time_settings = ("stable_topk",)  # the indexer is opaque to the compiler
    patches = (
        "attach",
        "check_loaded",
        "check_model",
        "compile_factors",
        "configure",
        "may_fuse_topk",
        "topk_blocks_flashinfer",
        "topk_blocks_msa",
        "topk_decode",
        "topk_deep_select",
        "topk_is_replaced",
        "topk_prefill",
        "topk_qsa",
    )

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        if not self.why_idle(config):
            _check_sparse_model(config)
        kernels, is_v41 = config.kernel_config, config.model_config.architecture == _V41
        if is_v41 and kernels.sparse_indexer_topk_backend == "auto":
            kernels.sparse_indexer_topk_backend = "per_row"  # on Hopper, auto is its own kernels

    def why_idle(self, config: VllmConfig) -> str | None:
        is_sparse = any(getattr(config.model_config.hf_text_config, name, None) for name in _SIGNS)
        return None if is_sparse else "The model has no sparse attention, so it needs none."

    def check_model(self, config: VllmConfig, model: nn.Module) -> None:
        if _has_indexer(model):
            _check_sparse_model(config)
            from graft.topk.blocks import select_blocks

            state = SelectorState.of()  # before vLLM plans for its own top-k
            state.topk, state.select_blocks = stable_topk, select_blocks

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        from vllm.logger import init_logger

        logger = init_logger("vllm.graft.topk")
        if not _has_indexer(runner.model):
            logger.info_once("graft: the model has no sparse attention for the stable top-k.")
            return StepHooks()
        _compile_kernels(runner)
        logger.info_once("graft: sparse attention picks its keys with the stable top-k.")
        return StepHooks()


def _has_indexer(model: nn.Module) -> bool:
    """The layers tell whether a model has sparse attention, since configs name it in many ways."""
    return any("Indexer" in type(module).__name__ for module in model.modules())


def _check_sparse_model(config: VllmConfig) -> None:
    from vllm.platforms import current_platform

    model = config.model_config
    if model.architecture not in COVERED:
        raise _refusal(f"the sparse attention of {model.architecture}")
    if current_platform.is_rocm() or current_platform.is_xpu():
        raise _refusal("GPUs other than NVIDIA's, whose indexers call their own kernels")
    if uses_monokernel(config):
        raise _refusal("--monokernel, which selects the keys inside its own kernel")
    if config.parallel_config.decode_context_parallel_size > 1:
        raise _refusal("decode context parallelism, which merges the ranks' keys in any order")
    if model.architecture == _V41 and current_platform.is_device_capability_family(80):
        raise _refusal("DeepSeek-V4.1 before Hopper, where it has kernels of its own")
    if (
        model.architecture.startswith("MiniMax")
        and config.attention_config.indexer_kv_dtype == "nvfp4"
    ):
        raise _refusal("MiniMax-M3's indexer in nvfp4")
    # Past this width, vLLM packs the selected ids with atomics, in an order that varies. An indexer
    # that pools its keys also selects the tokens of the last, incomplete pool.
    text = model.hf_text_config
    tail = (getattr(text, "index_kpool", None) or 1) - 1
    if (getattr(text, "index_topk", None) or 0) + tail > MAX_K:
        raise _refusal(f"more than {MAX_K} selected keys a token")


def _compile_kernels(runner: GPUModelRunner) -> None:
    """The kernels compile at boot, since warm-up's prompts may be too short to use them."""
    import torch

    ends = torch.zeros(1, dtype=torch.int32, device=runner.device)
    for dtype in (torch.float32, torch.bfloat16):
        stable_topk(ends.new_zeros(1, 1, dtype=dtype), None, ends, ends.new_empty(1, 1))


def _refusal(what: str) -> GraftError:
    return GraftError(
        f"The stable top-k does not cover {what}. To serve without it, give --no-stable-topk, or "
        "set STABLE_TOPK=0 for docker compose."
    )


EXPERIMENT = StableTopk()
