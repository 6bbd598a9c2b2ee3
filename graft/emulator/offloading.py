"""Plain copies stand in for those with which vLLM offloads its KV cache. Each is done at once.

Mirrors vllm.v1.simple_kv_offload.copy_backend.DmaCopyBackend
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyEngine
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.simple_kv_offload import worker as simple_worker


@functools.cache
def install() -> None:
    DeviceRuntimeFactory.register(PlatformEnum.OOT, __name__, EmulatedRuntime.__name__)
    stream: Any = torch.cuda.Stream
    stream.priority_range = lambda: (0, 0)
    torch.cpu.Stream.wait_event = lambda self, event: None  # type: ignore[method-assign]
    simple_worker.DmaCopyBackend = _BlockCopier


class EmulatedRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> CopyEngine:
        config = TorchEngineConfig(device_module=torch.cuda, copy_fn=_copy_bytes)
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


def _copy_bytes(sources: Tensor, targets: Tensor, sizes: Tensor, **hints: Any) -> None:
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


class _BlockCopier:
    def init(self, gpu: dict[str, Tensor], cpu: dict[str, Tensor], *streams: Any) -> None:
        self.gpu, self.cpu = gpu, cpu

    def launch_copy(
        self,
        sources: list[int],
        targets: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, torch.Event]],
        wait_event: torch.Event | None = None,
    ) -> None:
        source, target = (self.gpu, self.cpu) if is_store else (self.cpu, self.gpu)
        for name, blocks in source.items():
            target[name][targets] = blocks[sources]
        events_list.append((event_idx, torch.Event()))

    def shutdown(self) -> None:
        self.gpu, self.cpu = {}, {}
