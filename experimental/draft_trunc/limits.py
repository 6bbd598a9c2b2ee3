"""Settings and MoE backends are refused at boot if they make a cut unsafe or useless.

Uses vllm.model_executor.layers.fused_moe.modular_kernel.FusedMoEExperts
Uses vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm import envs

from graft.engine.limits import bypasses
from graft.errors import GraftError, refuse_any
from graft.settings import Settings

from .dead_rows import moe_layers, needs_clearing

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# The drafters that feed the acceptance estimator.
_DRAFTERS = (
    "DFlash",
    "DFlash2",
    "DSpark",
    "DSpine",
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


def check_config(config: VllmConfig, settings: Settings) -> None:
    """The configuration is checked before the weights load."""
    spec, parallel, given = config.speculative_config, config.parallel_config, settings.given()
    if spec is None:
        raise GraftError(
            "--trunc needs drafts. Give --drafter, or a speculative config. Or give --tree auto."
        )
    stock = next(
        c for c in type(spec.speculator_config).__mro__ if c.__module__.startswith("vllm.")
    )
    drafter = stock.__name__.removesuffix("SpeculatorConfig")
    if not has_learned_chances(settings) and drafter not in _DRAFTERS:
        raise GraftError(
            f"With {drafter} drafters, truncation needs the chances that tuned scores learn. Give "
            "--tree auto, or leave out --trunc."
        )
    conditions = bypasses(config) | {
        "VLLM_MOE_SKIP_PADDING=0": not envs.VLLM_MOE_SKIP_PADDING,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--data-parallel-size and --trunc-log together": (
            parallel.data_parallel_size > 1 and given.get("trunc_log")
        ),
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


def has_learned_chances(settings: Settings) -> bool:
    given = settings.given()
    return given.get("tree") in ("best-first", "path") and given.get("scores") != "drafter"


def check_experts(runner: GPUModelRunner) -> None:
    """The MoE kernels are checked again after loading, which may have replaced one."""
    check_model(runner.vllm_config, runner.model)
    if any(layer.do_naive_dispatch_combine for layer in moe_layers(runner.model)):
        raise GraftError(
            "These experts are routed after the data-parallel ranks' rows are gathered, where no "
            "row is known to be dead. Give another --moe-backend, or leave out --trunc."
        )


def check_model(config: VllmConfig, model: nn.Module) -> None:
    layers = moe_layers(model)
    if not layers and not any("MegaMoE" in type(each).__name__ for each in model.modules()):
        raise GraftError("Truncation cannot reach this model's experts. Leave out --trunc.")
    settings = Settings(**config.additional_config["graft"])
    if not layers and needs_clearing(config.model_config, settings):
        raise GraftError(
            "Truncation cannot clear MegaMoE's dead rows, which this model's layers would read. "
            "Give another --moe-backend, or leave out --trunc."
        )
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
