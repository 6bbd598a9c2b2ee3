"""Makes a stock vLLM to compare against, out of the patched one."""

import os
import shutil
from pathlib import Path

from graft.patcher.package import Package
from graft.patcher.plan import make_plan


def stock_environment(folder: Path) -> dict[str, str]:
    """Link vLLM into the folder and revert it there. Returns the variables that select it."""
    shutil.copytree(Package.find().root, folder / "vllm", copy_function=os.symlink)
    make_plan(Package(folder / "vllm"), {}).write()
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}
