"""This module finds the graft and the patched vLLM of another checkout."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from graft.errors import GraftError
from scripts.bench.machine import commit_of

_LOCATE = """
import graft, json
from importlib.util import find_spec
names = "graft.experimental", "graft.patches", "vllm"
print(json.dumps({"graft": graft.__file__} | {name: find_spec(name).origin for name in names}))
"""


class Install(NamedTuple):
    """It says how to run a graft. The default is this one."""

    python: Sequence[str] = (sys.executable,)
    variables: Mapping[str, str] = MappingProxyType({})
    commit: str | None = None


def find_install(path: Path) -> Install:
    """`path` is a Python, a checkout with a .venv, or a folder that holds graft/ and vllm/."""
    path = path.absolute()  # not resolved, since a venv's Python is a link to the system's
    if not path.exists():
        raise GraftError(f"--against {path} does not exist.")
    python = path if path.is_file() else path / ".venv/bin/python"
    # Without -P, Python would import the graft of the working directory.
    if python.exists():
        other = Install([str(python), "-P"])
    else:
        search = os.pathsep.join(filter(None, [str(path), os.getenv("PYTHONPATH")]))
        other = Install([sys.executable, "-P"], {"PYTHONPATH": search})
    ours, theirs = _locate(Install()), _locate(other)
    if shared := [name for name in ours if ours[name] == theirs[name]]:
        raise GraftError(
            f"--against {path} has no {' and no '.join(shared)} of its own, so this checkout's "
            "would run. Run `make patch` in that checkout, or install its graft and vLLM there."
        )
    return other._replace(commit=commit_of(Path(theirs["graft"])))


def _locate(install: Install) -> dict[str, str]:
    command, variables = [*install.python, "-c", _LOCATE], {**os.environ, **install.variables}
    try:
        found = subprocess.run(command, env=variables, capture_output=True, check=True).stdout
        return json.loads(found)
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise GraftError(f"{install.python[0]} is no Python that finds graft and vLLM.") from None
