"""Tests run on the emulator, or on the GPU with --gpu."""

import gc
import logging
import os
from pathlib import Path

import pytest

from graft import emulator


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU, not on the emulator")
    parser.addoption("--image", action="store_true", help="run the tests that need Docker")
    parser.addoption("--private-docker", action="store_true", help="start an engine for them")
    parser.addoption("--thorough", action="store_true", help="also run the slowest tests")
    parser.addoption("--pairs", type=Path, help="more trained pairs: see docs/reference/testing.md")
    parser.addoption("--requests", type=int, default=10, help="for each test of mixed traffic")
    parser.addoption("--soak", type=int, default=30, help="seconds for each soak test on a GPU")


def pytest_configure(config):
    """Runs before any test module imports torch."""
    gc.set_threshold(100_000)
    for name in [name for name in os.environ if name.startswith("GRAFT_")]:
        del os.environ[name]
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    if config.getoption("--gpu"):
        os.environ.update(VLLM_GPU_SYNC_CHECK="error", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    else:
        os.environ.update(emulator.ENVIRONMENT)
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")


def pytest_generate_tests(metafunc):
    if "pairs" in metafunc.fixturenames:
        folders = [pytest.param(Path(__file__).parent / "pairs", id="carried")]
        if given := metafunc.config.getoption("--pairs"):
            folders.append(pytest.param(given, id="given", marks=pytest.mark.thorough))
        metafunc.parametrize("pairs", folders, indirect=True)


def pytest_collection_modifyitems(config, items):
    other = "emulated" if config.getoption("--gpu") else "gpu"
    markers = [other, *(name for name in ("image", "thorough") if not config.getoption(name))]
    left_out = [item for item in items if any(map(item.get_closest_marker, markers))]
    if not config.getoption("--pairs"):
        left_out += [item for item in items if "given_pairs" in item.fixturenames]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="module", autouse=True)
def free_stopped_engines():
    yield
    gc.collect()
    gc.freeze()  # what is left is mostly modules, which need not be searched again


@pytest.fixture
def caplog(caplog):
    """Importing vLLM's API server raises the root logger's level for the whole process."""
    caplog.set_level(logging.WARNING)
    return caplog


@pytest.fixture
def forked_ranks(monkeypatch):
    """For an engine with several workers."""
    from tests import forks

    monkeypatch.setattr("vllm.v1.executor.multiproc_executor.get_mp_context", lambda: forks.CONTEXT)


@pytest.fixture(scope="session")
def device():
    import torch

    if not emulator.requested():
        return torch.device("cuda")
    from graft.emulator import interpreter

    interpreter.install()
    return torch.device("cpu")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.more_models import MoreModels

    return MoreModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def pairs(request):
    """tests/pairs. With --thorough, the test also runs on the folder given with --pairs."""
    return request.param.resolve()


@pytest.fixture
def given_pairs(request):
    """The folder given with --pairs. Without one, the test is left out."""
    return request.config.getoption("--pairs").resolve()
