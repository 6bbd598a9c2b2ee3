"""vLLM loads the emulator as an out-of-tree platform."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from graft.emulator import ENVIRONMENT
from graft.errors import GraftError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger("vllm.graft.emulator")

DEFAULT_KV_CACHE_BYTES = 1 << 30
_KV_DTYPES = ("auto", "fp8", "fp8_e4m3", "int8_per_token_head")


class EmulatedPlatform(Platform):
    # As PlatformEnum.CPU, vLLM would call operators that only its CPU wheel has.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects each new architecture in a fresh process, only to keep CUDA out of this one.
        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def apply_config_platform_defaults(cls, config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # which imports the platform

        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        config.cache_config.kv_cache_memory_bytes = (
            config.cache_config.kv_cache_memory_bytes or DEFAULT_KV_CACHE_BYTES
        )

    @classmethod
    def check_and_update_config(cls, config: VllmConfig) -> None:
        if config.model_config is None:
            return
        for name in ("TRITON_INTERPRET", "TORCHDYNAMO_DISABLE", "CUDA_VISIBLE_DEVICES"):
            if os.environ.get(name) != ENVIRONMENT[name]:
                raise GraftError(f"GRAFT_EMULATE=1 also needs {name}={ENVIRONMENT[name]!r}.")
        if config.model_config.dtype != torch.float32:
            raise GraftError(
                "The emulator runs in float32 only: Triton's interpreter computes wrong results "
                f"in {config.model_config.dtype}. Leave out --dtype."
            )
        if config.cache_config.cache_dtype not in _KV_DTYPES:
            raise GraftError(
                f"On the emulator, --kv-cache-dtype is one of {', '.join(_KV_DTYPES)}."
            )
        if config.model_config.is_mm_prefix_lm:  # as on a GPU: an image's tokens need each other
            config.scheduler_config.disable_chunked_mm_input = True
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "graft.emulator.worker.EmulatedWorker"
        logger.warning_once(
            "graft: the GPU is EMULATED on the CPU, in float32. Outputs are real; speed is not."
        )

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        layer: AttentionSelectorConfig | None = kwargs.get("attn_selector_config")
        if layer and layer.use_sparse:
            return "graft.emulator.sparse.EmulatedSparseBackend"
        if layer and layer.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "graft.emulator.communicator.EmulatedCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "emulated GPU"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> int:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL asks a CPU for cores to keep to itself, and gets none."""
        return []

    @classmethod
    def _nothing_to_do(cls, *args: Any, **kwargs: Any) -> None: ...

    import_kernels = _nothing_to_do
    set_device = _nothing_to_do
    manual_seed_all = _nothing_to_do
    check_runner_kv_caches_multi_layer = _nothing_to_do
