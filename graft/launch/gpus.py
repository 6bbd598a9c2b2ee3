"""Describe the GPU that `graft check` is for, from its name or from the driver."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from graft.errors import GraftError


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    gib: float  # A program can use this much, which is less than the nominal size.


KNOWN = (
    Gpu("T4", 75, 14.6),
    Gpu("A100-40GB", 80, 39.5),
    Gpu("A100", 80, 79.2),
    Gpu("A10", 86, 22.0),
    Gpu("A10G", 86, 22.0),
    Gpu("A40", 86, 44.4),
    Gpu("RTX-A6000", 86, 47.4),
    Gpu("RTX-3090", 86, 23.6),
    Gpu("L4", 89, 22.0),
    Gpu("L40S", 89, 44.4),
    Gpu("RTX-4090", 89, 23.5),
    Gpu("H100", 90, 79.2),
    Gpu("H20", 90, 95.0),
    Gpu("H200", 90, 139.8),
    Gpu("GH200", 90, 95.0),
    Gpu("GH200-144G", 90, 142.5),
    Gpu("B200", 100, 178.3),
    Gpu("GB200", 100, 184.0),
    Gpu("B300", 103, 267.7),
    Gpu("RTX-5080", 120, 15.5),
    Gpu("RTX-5090", 120, 31.4),
    Gpu("RTX-PRO-6000", 120, 95.0),
    Gpu("GB10", 121, 119.6),  # a DGX Spark's, which the CPU uses too
)


def named(text: str) -> Gpu:
    """Parse a name such as `NVIDIA GeForce RTX 4090`, or a description such as `sm_89:24`."""
    if match := re.fullmatch(r"sm_?(\d{2,3}):(\d{1,4}(?:\.\d+)?)", text.strip().lower()):
        return Gpu(f"sm_{match[1]}", int(match[1]), float(match[2]))
    words = _words(text)
    # The longest match wins, so that an A100-40GB is no A100.
    if found := [gpu for gpu in KNOWN if _words(gpu.name) - {"rtx"} <= words]:
        return max(found, key=lambda gpu: len(gpu.name))
    raise GraftError(
        f"--gpu must be one of {', '.join(gpu.name for gpu in KNOWN)}, or a compute capability and "
        f"GiB of memory such as sm_89:24. It is {text[:40]!r}."
    )


def installed() -> Gpu | None:
    """Ask nvidia-smi for the first visible GPU, so that CUDA stays unloaded."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader"]
    if picked := os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip():
        query.append(f"--id={picked}")
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    if match := re.match(r"(.+), (\d+)\.(\d), (?:(\d+) MiB|\[?N/A|\[?Not Supported)", answer):
        # A GPU that shares the CPU's memory reports none.
        shared = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        return Gpu(match[1], int(match[2] + match[3]), round(int(match[4] or shared) / 1024, 1))
    return None


def _words(name: str) -> set[str]:
    return set(re.findall(r"rtx|pro|[a-z0-9]+", name.lower()))
