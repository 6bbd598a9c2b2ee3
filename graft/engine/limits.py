"""Under some of vLLM's settings, a step does not pass through graft's hooks as they expect."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def bypasses(config: VllmConfig) -> dict[str, object]:
    """A true value marks a setting that is on. Experiments that change a step refuse them all."""
    from vllm import envs
    from vllm.platforms import current_platform

    from graft import emulator

    model, parallel = config.model_config, config.parallel_config
    media, spec = model.multimodal_config, config.speculative_config
    is_nvidia = current_platform.is_cuda() or emulator.requested()
    return {
        "GPUs other than NVIDIA's, such as ROCm": not is_nvidia,
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "--mm-encoder-only": media is not None and media.mm_encoder_only,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "prefill_skip_draft_verification": spec and spec.prefill_skip_draft_verification,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--monokernel": uses_monokernel(config),
        "VLLM_USE_RUST_FRONTEND=1": envs.VLLM_USE_RUST_FRONTEND,
        "VLLM_USE_RUST_FRONTEND=auto": envs.VLLM_USE_RUST_FRONTEND is None,
        "a --worker-cls that does not extend vLLM's GPU worker": _is_foreign(
            parallel.worker_cls, "vllm.v1.worker.gpu_worker.Worker"
        ),
        "a --scheduler-cls that does not extend vLLM's scheduler": _is_foreign(
            config.scheduler_config.scheduler_cls, "vllm.v1.core.sched.scheduler.Scheduler"
        ),
    }


def ranks_schedule_alone(config: VllmConfig) -> bool:
    """Under torchrun every rank has a scheduler. All must decide alike, so no clock may count."""
    parallel = config.parallel_config
    return parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1


def uses_monokernel(config: VllmConfig) -> bool:
    """A monokernel runs the whole model. vLLM has two switches for it."""
    extra = config.additional_config
    backend = extra.get("decode_backend") if isinstance(extra, dict) else None
    return bool(config.kernel_config.monokernel) or backend == "latency_specialized"


def _is_foreign(given: type | str | None, stock: str) -> bool:
    from vllm.utils.import_utils import resolve_obj_by_qualname

    if given in (None, "auto"):
        return False
    own = resolve_obj_by_qualname(given) if isinstance(given, str) else given
    return not issubclass(own, resolve_obj_by_qualname(stock))
