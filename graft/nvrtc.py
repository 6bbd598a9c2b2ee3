"""Compiles a CUDA C++ file at run time, and launches its kernel in clusters."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def compile_cubin(
    source: Path,
    macros: Mapping[str, object],
    capability: tuple[int, int],
    suffix: str = "",  # "a" admits the instructions that later GPUs lack
) -> bytes:
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    options = ["-arch=sm_{}{}{}".format(*capability, suffix), f"-I{source.parent}", "-std=c++17"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    (failure,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [each.encode() for each in options]
    )
    if failure:
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise RuntimeError(f"NVRTC cannot compile {source.name}:\n{log.decode()}")
    cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin


class Kernel:
    def __init__(self, cubin: bytes, name: str, parameters: Sequence[type]) -> None:
        self.parameters, self.shared_bytes = tuple(parameters), 0
        # A library, unlike a module, belongs to no one device.
        library = _checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
        self.kernel = _checked(driver.cuLibraryGetKernel(library, name.encode()))

    def reserve_shared(self, size: int, device: torch.device) -> None:
        """Gives each block that many bytes of dynamic shared memory."""
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuKernelSetAttribute(limit, size, self.kernel, device.index))
        self.shared_bytes = size

    def launch(self, clusters: int, blocks: int, threads: int, *arguments: float) -> None:
        """On torch's current device and stream. `blocks` are those of one cluster."""
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = blocks, 1, 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = clusters * blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = torch.cuda.current_stream().cuda_stream
        config.attrs, config.numAttrs = [cluster], int(blocks > 1)
        _checked(driver.cuLaunchKernelEx(config, self.kernel, (arguments, self.parameters), 0))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"A CUDA call failed: {status!r}")
    return values[0] if values else None
