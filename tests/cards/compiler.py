"""Compile every launch of launches.py for one card, on a machine that has no GPU.

The tensors are on the CPU and say that they are not, so each kernel gets its tiles for a GPU.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

# The most shared memory that a block may have, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}


def stand_in_for(capability):
    """A launch then only compiles. The returned list gets each kernel's name and shared memory."""
    properties = SimpleNamespace(
        shared_memory_per_block_optin=SHARED_KIB[capability] << 10,
        multi_processor_count=80,
        major=capability // 10,
        minor=capability % 10,
    )
    torch.Tensor.is_cuda = True
    torch.cuda.get_device_properties = lambda device: properties
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        result = run(kernel, *arguments, warmup=True, **options)
        compiled.append((f"{kernel.module}.{kernel.__name__}", result.metadata.shared))

    triton.JITFunction.run = compile_only
    return compiled


if __name__ == "__main__":
    from tests.cards import launches

    torch.manual_seed(0)
    capability = int(sys.argv[1])
    compiled, by_case = stand_in_for(capability), {}
    for name, launch in launches.for_card(capability).items():
        launch()
        by_case[name], compiled[:] = list(compiled), []
    print(json.dumps(by_case))
