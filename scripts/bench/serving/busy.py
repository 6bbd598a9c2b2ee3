"""This module reads from NVIDIA's driver how much of the time the GPU runs a kernel."""

import asyncio
import statistics
import time

import torch
from vllm.third_party import pynvml

_EVERY = 0.2  # seconds, which is about the driver's own period


async def gpu_busy(delay: float, seconds: float) -> float | None:
    """The result is a percentage, over the `seconds` that follow the `delay`."""
    if not torch.cuda.device_count():
        return None
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(0))
    samples: list[int] = []
    end = time.monotonic() + delay + seconds
    await asyncio.sleep(delay)
    while not samples or time.monotonic() + _EVERY < end:
        await asyncio.sleep(_EVERY)
        rates = await asyncio.to_thread(pynvml.nvmlDeviceGetUtilizationRates, gpu)
        samples.append(rates.gpu)
    return statistics.fmean(samples)
