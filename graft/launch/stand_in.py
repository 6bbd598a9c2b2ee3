"""Make vLLM believe that this process has a given GPU, so that its own code makes the choices.

A model can then be built, with no memory behind its tensors. Nothing can be run.

Uses vllm.config.VllmConfig
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from graft.launch.gpus import Gpu

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GRAFT_EMULATE": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # The image has them. vLLM would otherwise ask a server.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# These cannot be loaded without a driver.
_LIBRARIES = (
    "_C_stable_libtorch",
    "_deepselect_C",
    "_flashkda_C",
    "_flashmla_C",
    "_flashmla_extension_C",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
# Those libraries would report each kernel from this compute capability on.
_MIN_CAPABILITIES = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}
_DEVICE_COUNT = 1024  # Any parallel size can then be checked.


def install(gpu: Gpu) -> None:
    """Fake the GPU. Call this before torch or vLLM is imported."""
    os.environ.update(ENVIRONMENT)
    logging.disable(logging.WARNING)  # what the boot would log is of no use here
    for name in _LIBRARIES:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    _describe_to_torch(gpu)
    _describe_to_humming(gpu)
    _describe_to_vllm(gpu)


def _describe_to_torch(gpu: Gpu) -> None:
    import torch

    major, minor = divmod(gpu.capability, 10)
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        total_memory=int(gpu.gib * 2**30),
        multi_processor_count=128,
    )
    answers = {
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "get_device_name": gpu.name,
        "current_device": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    torch.accelerator.current_device_index = lambda: 0
    vars(torch.accelerator)["device_index"] = nullcontext
    for name, first in _MIN_CAPABILITIES.items():
        setattr(torch.ops._C, name, lambda capability, first=first: capability >= first)
    vars(torch.ops._flashkda_C)["get_workspace_size"] = lambda *shape: 1


def _describe_to_humming(gpu: Gpu) -> None:
    """This library of quantized kernels asks the driver itself."""
    card = SimpleNamespace(sm_version=gpu.capability)
    module = sys.modules["humming.utils.device"] = ModuleType("device")
    vars(module)["_get_device_info_extension"] = lambda: SimpleNamespace(_DeviceInfo=lambda _: card)


class _Operators:
    """This mocks missing operators, which a model looks up as it is built but does not call."""

    def __init__(self, known: Any) -> None:
        self.known = known

    def __getattr__(self, name: str) -> Any:
        return getattr(self.known, name, mock.Mock(name=name))


def _describe_to_vllm(gpu: Gpu) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(*divmod(gpu.capability, 10)),
        "get_device_name": gpu.name,
        "get_device_total_memory": int(gpu.gib * 2**30),
        "device_count": _DEVICE_COUNT,
        "num_compute_units": 128,
        "is_integrated_gpu": False,
        "is_fully_connected": True,
        "is_cumem_allocator_available": True,  # for sleep mode; it links to the driver
        "is_pin_memory_available": False,
        "import_kernels": None,
    }
    if vllm.platforms._current_platform is None:
        vllm.platforms._current_platform = type("DescribedPlatform", (CudaPlatformBase,), {})()
    platform = type(vllm.platforms._current_platform)
    for name, answer in answers.items():
        setattr(platform, name, staticmethod(lambda *args, answer=answer, **kwargs: answer))

    import vllm.v1.worker.cpu.shm  # stand-ins for streams and events
    from vllm.model_executor.models import registry

    # vLLM inspects each new architecture in a fresh process, which would find no GPU.
    registry._run_in_subprocess = _inspect


def _inspect(inspect: Callable[[], Any]) -> Any:
    with with_every_operator():
        return inspect()


def with_every_operator() -> AbstractContextManager[Any]:
    """Many of vLLM's modules look an operator up as they are imported."""
    import torch
    import vllm._cpu_ops
    import vllm._custom_ops  # noqa: F401  (first, since both register shapes for those they find)

    return mock.patch.object(torch.ops, "_C", _Operators(torch.ops._C))


@contextmanager
def building(config: Any) -> Iterator[None]:
    """Put the tensors of new layers on the meta device, until the block ends."""
    import torch
    from torch.overrides import TorchFunctionMode
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker import workspace

    class OnMetaDevice(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = dict(kwargs or {})
            if kwargs.get("device") is not None and str(kwargs["device"]) != "cpu":
                kwargs["device"] = "meta"
            if function is torch.Tensor.to:
                args = ["meta" if str(each).startswith("cuda") else each for each in args]
            return function(*args, **kwargs)

    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("meta"))
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        OnMetaDevice(),
        with_every_operator(),
    ):
        yield
