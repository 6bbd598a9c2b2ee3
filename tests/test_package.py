"""The wheel, unpacked far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.lib.stock import stock_environment

ROOT = Path(__file__).parent.parent
FOLDERS = {"graft": "graft", "experimental": "graft/experimental", "patches": "graft/patches"}


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in paths}


@pytest.mark.emulated
def test_the_wheel_holds_every_file_and_patches_a_stock_vllm(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", sys.executable]
    subprocess.run(
        [*install, "--no-deps", "--no-build-isolation", "--target", site, source], check=True
    )
    expected = {Path(to, path) for name, to in FOLDERS.items() for path in files_in(ROOT / name)}
    assert {Path("graft", path) for path in files_in(site / "graft")} == expected

    variables = os.environ | stock_environment(site)
    patched = subprocess.check_output(
        [site / "bin/graft", "patch"], env=variables, cwd=site / "bin"
    )
    assert f"Files changed in {site / 'vllm'}" in patched.decode()
    assert "graft_hooks.attach" in (site / "vllm/v1/worker/gpu/model_runner.py").read_text()
