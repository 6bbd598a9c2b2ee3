"""This module finds the hardware and the versions that a figure is measured on."""

import os
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel

from graft import emulator

ROOT = Path(__file__).parents[2]
PACKAGES = {"vllm": "vLLM", "torch": "torch", "triton": "Triton"}


class Machine(BaseModel, extra="forbid"):
    """A field is None if it was not recorded."""

    hardware: str | None = None
    driver: str | None = None
    vllm: str | None = None
    torch: str | None = None
    triton: str | None = None
    commit: str | None = None  # graft's


def this_machine() -> Machine:
    if emulator.needed():
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware, driver = f"the emulator, on {cpu[1] if cpu else 'a CPU'}", None
    else:
        first = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        query = ["--query-gpu=name,driver_version", "--format=csv,noheader", f"--id={first}"]
        hardware, _, driver = (_output("nvidia-smi", *query) or "a GPU").partition(", ")
    versions = {name: version(name) for name in PACKAGES}
    return Machine(
        hardware=hardware, driver=driver or None, commit=commit_of(Path(__file__)), **versions
    )


def commit_of(file: Path) -> str | None:
    """A file that git does not track has none, even if it lies inside a checkout."""
    git = ["git", "-C", str(file.parent)]
    if not _output(*git, "ls-files", file.name):
        return None
    return _output(*git, "describe", "--always", "--dirty", "--exclude=*")


def _output(*command: str) -> str | None:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
