import functools
import gc
import json
from pathlib import Path

import pytest

from graft.cli import main
from graft.patcher import plan
from graft.patcher.package import Package
from graft.patcher.patch import unpatched
from graft.patcher.record import read_record
from tests.patcher.copies import FILES, write_files

_compile_once = functools.cache(compile)


@pytest.fixture(scope="module", autouse=True)
def free_stopped_engines():
    """These tests start no engine. The collector would only spend its time on syntax trees."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def stock_texts():
    installed = Package.find()
    first_release = json.loads(Path(__file__).with_name("first_release.json").read_text())
    files = {*FILES, *read_record(), "_version.py", *(file for file, _, _ in first_release)}
    return {file: unpatched(installed.read(file)) for file in files}


@pytest.fixture
def root(tmp_path, stock_texts, monkeypatch):
    """Make a vLLM with only the files that graft uses, and so with no compiled library."""
    monkeypatch.setattr(plan, "compile", _compile_once, raising=False)  # most of a test's time
    return write_files(tmp_path / "vllm", stock_texts)


@pytest.fixture
def patch(root, capsys):
    def run(*flags):
        code = main(["patch", "--root", str(root), *flags])
        return code, "".join(capsys.readouterr())

    return run
