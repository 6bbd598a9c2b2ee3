"""The wheel, unpacked far from the checkout, and the editable install."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from scripts.lib.stock import stock_environment

ROOT = Path(__file__).parent.parent
FOLDERS = {"graft": "graft", "experimental": "graft/experimental", "patches": "graft/patches"}


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in paths}


def install_a_copy(source, site, *flags):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "setup.py", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", sys.executable]
    subprocess.run(
        [*install, "--no-deps", "--no-build-isolation", "--target", site, *flags, source],
        check=True,
    )


@pytest.mark.emulated
def test_a_script_beside_a_clone_named_graft_imports_the_editable_install(tmp_path):
    clone = tmp_path / "graft"
    (clone / "control").mkdir(parents=True)
    venv.create(tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install_a_copy(clone, site, "--editable")
    (tmp_path / "script.py").write_text(
        "import graft.control.parser, graft.launch.drafter, graft.experimental.tree\n"
        "print(graft.__file__, graft.launch.drafter.__file__, graft.experimental.tree.__file__)"
    )

    def python(*words):
        command = [tmp_path / "venv/bin/python", *words]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    files = ["graft/__init__.py", "graft/launch/drafter.py", "experimental/tree/__init__.py"]
    assert python("script.py") == [str(clone / name) for name in files]
    assert python("-m", "graft", "--version")[0] == "graft"


@pytest.mark.emulated
def test_the_wheel_holds_every_file_and_patches_a_stock_vllm(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    install_a_copy(source, site)
    expected = {Path(to, path) for name, to in FOLDERS.items() for path in files_in(ROOT / name)}
    assert {Path("graft", path) for path in files_in(site / "graft")} == expected

    variables = os.environ | stock_environment(site)
    patched = subprocess.check_output(
        [site / "bin/graft", "patch"], env=variables, cwd=site / "bin"
    )
    assert f"Files changed in {site / 'vllm'}" in patched.decode()
    assert "graft_hooks.attach" in (site / "vllm/v1/worker/gpu/model_runner.py").read_text()
