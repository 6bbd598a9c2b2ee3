"""Imitate the mount of a ConfigMap, and start a Python that cannot write in it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Root ignores a folder's mode until it gives this capability up.
_WITHOUT_OVERRIDE = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
PYTHON = [*(_WITHOUT_OVERRIDE if os.geteuid() == 0 else []), sys.executable]


def publish(path, text):
    """Swap the link `..data` to a new folder, and delete the old one."""
    folder, data = path.parent, path.with_name("..data")
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    old, new = data.resolve(), Path(tempfile.mkdtemp(prefix="..", dir=folder))
    (new / path.name).write_text(text)
    new.chmod(0o555)
    path.with_name("..data_tmp").symlink_to(new.name)
    path.with_name("..data_tmp").replace(data)
    if not path.is_symlink():
        path.symlink_to(f"..data/{path.name}")
    folder.chmod(0o555)
    if old != data:
        old.chmod(0o755)
        shutil.rmtree(old, ignore_errors=True)


def graft_in_the_pod(*words):
    command = [*PYTHON, "-m", "graft", *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr
