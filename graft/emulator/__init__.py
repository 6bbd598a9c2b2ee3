"""The emulator runs vLLM's GPU model runner and Triton kernels on CPU tensors.

It is active only under GRAFT_EMULATE=1. The variables of ENVIRONMENT must be set before torch,
Triton or vLLM is imported.
"""

import gc
import os

ENVIRONMENT = {
    "GRAFT_EMULATE": "1",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # vLLM accepts a Triton with no driver only when no device is meant to be visible.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def requested() -> bool:
    return os.environ.get("GRAFT_EMULATE") == "1"


def needed() -> bool:
    """A model runs on the emulator if that was requested, or if the machine has no GPU."""
    if requested():
        return True
    import torch

    # Unlike is_available(), this counts a GPU whose driver is too old: that must be an error.
    return torch.cuda.device_count() == 0


def platform_plugin() -> str | None:
    if not requested():
        return None
    gc.set_threshold(100_000)  # with Python's 700, collecting takes a quarter of the boot
    return "graft.emulator.platform.EmulatedPlatform"
