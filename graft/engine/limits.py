"""Under some of vLLM's settings, a step does not pass through graft's hooks as they expect."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CPU_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")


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
        **_connectors(config),
        "prefill_skip_draft_verification": spec and spec.prefill_skip_draft_verification,
        "--enable-eplb": parallel.enable_eplb,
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


def _connectors(config: VllmConfig) -> dict[str, object]:
    """Only vLLM's own two connectors for offloading to the CPU are allowed.

    They copy only blocks of accepted tokens, and only once the step and its drafter have run.
    Others may read a layer's KV in the forward pass, before the accepted path has moved into place.
    """
    cache, transfer = config.cache_config, config.kv_transfer_config
    # vLLM turns --kv-offloading-size and HiSparse's budget into connectors only after our check.
    is_sized, backend = cache.kv_offloading_size is not None, cache.kv_offloading_backend
    refused: dict[str, object] = {
        f"--kv-offloading-backend {backend}": is_sized and backend != "native",
        "HiSparse": config.attention_config.hisparse_config is not None,
    }
    if transfer is None:
        return refused
    name, extra = transfer.kv_connector, transfer.kv_connector_extra_config
    is_other = not is_sized and name not in (None, *_CPU_CONNECTORS)
    return refused | {
        f"the KV connector {name} (--kv-transfer-config)": is_other,
        "a kv_connector_module_path (--kv-transfer-config)": transfer.kv_connector_module_path,
        "KV offloading beyond the CPU's memory (--kv-transfer-config)": (
            extra.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec"
            or extra.get("kv_offload_backend", "cpu") != "cpu"
        ),
    }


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
