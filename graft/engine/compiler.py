"""Compiles a CUDA C++ file at run time, and launches its kernel in clusters."""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p
from pathlib import Path

import torch
from cuda import core
from cuda.bindings import driver


def compile_cubin(
    source: Path,
    macros: Mapping[str, object],
    capability: tuple[int, int],
    suffix: str = "",  # "a" admits the instructions that later GPUs lack
) -> bytes:
    options = core.ProgramOptions(
        name=source.name,
        arch="sm_{}{}{}".format(*capability, suffix),
        std="c++17",
        include_path=str(source.parent),
        define_macro=[(name, str(value)) for name, value in macros.items()],
    )
    try:
        return bytes(core.Program(source.read_text(), "c++", options).compile("cubin").code)
    except Exception as error:  # cuda.core does not export the type
        raise RuntimeError(f"NVRTC cannot compile {source.name}:\n{error}") from error


class Kernel:
    def __init__(self, cubin: bytes, name: str, parameters: Sequence[type]) -> None:
        """`parameters` are types of ctypes."""
        self.parameters, self.shared_bytes = tuple(parameters), 0
        self.code = core.ObjectCode.from_cubin(cubin)
        self.kernel = self.code.get_kernel(name)

    def reserve_shared(self, size: int, device: torch.device) -> None:
        """Gives each block that many bytes of dynamic shared memory."""
        # cuda.core can read a kernel's attributes, but not set them.
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        (failure,) = driver.cuKernelSetAttribute(limit, size, self.kernel.handle, device.index)
        if failure:
            raise RuntimeError(f"A CUDA call failed: {failure!r}")
        self.shared_bytes = size

    def launch(self, clusters: int, blocks: int, threads: int, *arguments: float) -> None:
        """On torch's current device and stream. `blocks` are those of one cluster."""
        config = core.LaunchConfig(
            grid=clusters,
            cluster=blocks if blocks > 1 else None,
            block=threads,
            shmem_size=self.shared_bytes,
        )
        # cuda.core passes a plain int as a pointer.
        typed = (
            value if kind is c_void_p else kind(value)
            for kind, value in zip(self.parameters, arguments, strict=True)
        )
        stream = core.Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        core.launch(stream, config, self.kernel, *typed)
