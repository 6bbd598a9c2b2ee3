"""A CUDA C++ file is compiled at run time, and its kernel is launched in clusters."""

import functools
from collections.abc import Mapping, Sequence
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
    def __init__(
        self,
        cubin: bytes,
        name: str,
        parameters: Sequence[type],  # of ctypes
        # May start while the kernel before it ends, so it must use `griddepcontrol.wait`.
        overlaps: bool = False,
    ) -> None:
        self.parameters, self.shared_bytes, self.overlaps = tuple(parameters), 0, overlaps
        self.code = core.ObjectCode.from_cubin(cubin)
        self.kernel = self.code.get_kernel(name)

    def reserve_shared(self, size: int, device: torch.device) -> None:
        """Each block gets `size` bytes of dynamic shared memory."""
        # cuda.core can read a kernel's attributes, but not set them.
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(*driver.cuKernelSetAttribute(limit, size, self.kernel.handle, device.index))
        self.shared_bytes = size

    def launch(self, clusters: int, blocks: int, threads: int, *arguments: float) -> None:
        """The kernel runs on torch's current device and stream. A cluster has `blocks` blocks."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX = clusters * blocks, threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = torch.cuda.current_stream().cuda_stream
        config.attrs = attributes = _attributes(blocks, self.overlaps)
        config.numAttrs = len(attributes)
        kernel, typed = int(self.kernel.handle), (arguments, self.parameters)
        _check(*driver.cuLaunchKernelEx(config, kernel, typed, 0))


@functools.cache
def _attributes(blocks: int, overlaps: bool) -> list[driver.CUlaunchAttribute]:
    """cuda.core can overlap launches only from version 1.2, and a base image may be older."""
    overlap, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = int(overlaps)
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = blocks, 1, 1
    return [overlap, cluster] if blocks > 1 else [overlap]


def _check(failure: driver.CUresult) -> None:
    if failure:
        raise RuntimeError(f"A CUDA call failed: {failure!r}")
