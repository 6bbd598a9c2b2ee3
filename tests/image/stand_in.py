"""A stand-in for vLLM's image, made of this Python, its packages and an unpatched vLLM.

vLLM's CUDA binaries are left out. The other large packages stay here, to be mounted.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from graft.patcher.package import Package
from graft.patcher.plan import make_plan

SITE = Path(sysconfig.get_path("purelib"))
STDLIB = Path(sysconfig.get_path("stdlib"))
SITE_IN_IMAGE = STDLIB / "site-packages"
_AT_BUILD = ("vllm", "setuptools", "_distutils_hack", "yaml", "packaging")
_AT_BUILD += ("cuda", "numpy", "numpy.libs")  # the build imports cuda-core
_TOOLS = ("sh", "cp", "mkdir", "sed")
_LIBRARIES = "stdc++.so.6 gcc_s.so.1 rt.so.1 dl.so.2 pthread.so.0 util.so.1 z.so.1 resolv.so.2"


def mounted_packages():
    return [
        path
        for path in SITE.iterdir()
        if path.is_dir()
        and path.suffix != ".dist-info"
        and path.name not in (*_AT_BUILD, "graft", "__pycache__")
    ]


def write_root(root):
    def add(source, target=None, **options):
        target = root / Path(target or source).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_dir():
            shutil.copytree(source, target, **options)
        else:
            shutil.copy2(source, target)

    def large_binaries(folder, names):
        return [name for name in names if Path(folder, name).stat().st_size > 5 << 20]

    # Leaves bytecode to copy. Without it, every container would compile the server again.
    importlib.import_module("vllm.entrypoints.cli.serve")
    python, mounted = Path(sys.executable).resolve(), mounted_packages()
    add(python)
    add(STDLIB, ignore=shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc"))
    for path in SITE.iterdir():
        if path not in mounted and not re.search("graft|__pycache__", path.name):
            ignore = large_binaries if path.name == "vllm" else None
            add(path, SITE_IN_IMAGE / path.name, ignore=ignore)
    site = root / SITE_IN_IMAGE.relative_to("/")
    make_plan(Package(site / "vllm"), {}).write()
    for plugin in site.glob("kernels-*/entry_points.txt"):  # of setuptools, and only mounted later
        plugin.unlink()

    tools = [*map(shutil.which, _TOOLS), Path(sys.executable).with_name("uv")]
    for tool in tools:
        add(tool, f"/bin/{Path(tool).name}")
    modules = (STDLIB / "lib-dynload").glob("*.so")
    linked = subprocess.run(
        ["ldd", python, *tools, *modules], capture_output=True, text=True
    ).stdout
    libraries = set(re.findall(r"(/\S+) \(0x", linked))
    folder = next(Path(each).parent for each in libraries if each.endswith("/libc.so.6"))
    for library in libraries | {f"{folder}/lib{name}" for name in _LIBRARIES.split()}:
        add(library)

    for name in ("tmp", "root", "etc"):
        (root / name).mkdir(exist_ok=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    os.symlink(python, root / "bin/python3")
    return f"/bin:{python.parent}"


def build(tag, folder):
    path = write_root(folder)
    archive = subprocess.Popen(["tar", "-C", folder, "-c", "."], stdout=subprocess.PIPE)
    # Every package that the Dockerfile asks for is there already.
    changes = ["--change", f"ENV PATH={path} UV_OFFLINE=1"]
    subprocess.run(["docker", "import", *changes, "-", tag], stdin=archive.stdout, check=True)
    assert archive.wait() == 0
    shutil.rmtree(folder)
