"""Settings and MoE backends are refused at boot if they make a cut unsafe or useless.

Uses vllm.model_executor.layers.fused_moe.modular_kernel.FusedMoEExperts
Uses vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm import envs

from graft.engine.limits import bypasses
from graft.errors import GraftError, refuse_any

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# The drafters that feed the acceptance estimator.
_DRAFTERS = (
    "DFlash",
    "DFlash2",
    "Eagle",
    "Eagle3",
    "MTP",
    "MultiModuleMTP",
    "Gemma4MTP",
    "StandaloneAR",
)
# The modules of vLLM's experts that skip a route to -1.
_SKIPPING_EXPERTS = (
    "cutlass_moe",
    "deep_gemm_moe",
    "fused_humming_moe",
    "marlin_moe",
    "triton_cutlass_moe",
    "triton_deep_gemm_moe",
    "triton_moe",
)


def check_config(config: VllmConfig, has_trees: bool = False) -> None:
    """The configuration is checked before the weights load."""
    spec, model, parallel = config.speculative_config, config.model_config, config.parallel_config
    # A dead row holds garbage. Plain attention and the trees' kernels keep it from the live ones.
    if not has_trees and (model.use_mla or model.is_hybrid or model.is_attention_free):
        layers = "MLA attention" if model.use_mla else "recurrent layers"
        raise GraftError(
            f"On a model with {layers}, truncation needs a tree. Leave out --trunc, or add --tree "
            "if trees work for this model."
        )
    if spec is None:
        raise GraftError("--trunc needs a drafter. Give --drafter, or a speculative config.")
    stock = next(
        c for c in type(spec.speculator_config).__mro__ if c.__module__.startswith("vllm.")
    )
    drafter = stock.__name__.removesuffix("SpeculatorConfig")
    conditions = bypasses(config) | {
        f"{drafter} drafters": drafter not in _DRAFTERS,
        "VLLM_MOE_SKIP_PADDING=0": not envs.VLLM_MOE_SKIP_PADDING,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "sequence parallelism": parallel.use_sequence_parallel_moe or parallel.enable_hc_sp,
        "microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        "enable_adaptive_verification": spec.enable_adaptive_verification,
        "use_local_argmax_reduction": spec.use_local_argmax_reduction,
        f"rejection_sample_method={spec.rejection_sample_method}": (
            spec.rejection_sample_method != "standard"
        ),
    }
    refuse_any(
        conditions, "Truncation does not work with {}. Serve without that, or leave out --trunc."
    )


def check_experts(runner: GPUModelRunner) -> None:
    """The MoE kernels are checked again after loading, which may have replaced one."""
    check_model(runner.vllm_config, runner.model)


def check_model(config: VllmConfig, model: nn.Module) -> None:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    modules = list(model.modules())
    layers = [module for module in modules if isinstance(module, MoERunner)]
    if not layers and not any("MegaMoE" in type(module).__name__ for module in modules):
        raise GraftError("Truncation cannot reach this model's experts. Leave out --trunc.")
    # Gemma-4's own router masks dead rows, and does not declare it.
    is_gemma4 = config.model_config.hf_text_config.model_type.startswith("gemma4")
    for layer in layers:
        if not (layer.router.masks_padding or is_gemma4):
            raise GraftError(
                f"This model's router, {type(layer.router).__name__}, sends dead drafts to experts "
                "too. Leave out --trunc."
            )
        _check_backend(layer, config.kernel_config.moe_backend)


def why_not_experts(experts: Any) -> str | None:
    modules = {base.__module__.rpartition(".")[2] for base in experts.__mro__}
    if modules.isdisjoint(_SKIPPING_EXPERTS) or experts.is_monolithic():
        return "is not known to skip expert -1, which truncation needs"
    return None


def _check_backend(layer: MoERunner, asked: str) -> None:
    method = layer.routed_experts.quant_method
    if method.moe_kernel:
        experts = type(method.moe_kernel.fused_experts)
    else:
        experts = getattr(method, "experts_cls", None) or type(method)
    if reason := why_not_experts(experts):
        remedy = "Leave out --moe-backend, and graft picks one that does."
        if asked == "auto":  # and so graft found none that would do
            remedy = "Leave out --trunc."
        raise GraftError(f"The MoE backend {experts.__name__} {reason}. {remedy}")
