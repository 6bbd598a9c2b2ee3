import contextlib
import socket

import pytest

from graft.cli import main
from graft.engine.watcher import Watcher


@pytest.fixture
def path(tmp_path):
    return tmp_path / "control.yaml"


@pytest.fixture
def no_server():
    """Yield a URL whose port is ours, and refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def ctl(path, no_server, capsys, monkeypatch):
    monkeypatch.setattr("graft.client.ctl.DEFAULT_URL", no_server)

    def run(*words):
        code = main(["ctl", "--control", str(path), "--wait", "60", *words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def watch(path):
    """Yield a function that starts a watcher with the given boot settings."""

    def start(boot):
        started = Watcher(path, boot)
        started.poll()
        started.start()
        stack.callback(started.stopped.set)
        return started

    with contextlib.ExitStack() as stack:
        yield start
