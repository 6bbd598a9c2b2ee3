"""A server whose control folder is read-only answers in a spare folder, and on /metrics."""

import contextlib
import os
import subprocess
import tempfile

import pytest

from graft.client import remote
from graft.client.ab import tune
from graft.client.ab.sides import Controls
from graft.control import places
from graft.control.status import Status
from graft.engine.watcher import Watcher
from graft.settings import Settings
from tests.control.config_map import PYTHON, publish
from tests.servers import wait_until

SERVER = """
import os, pathlib, sys
import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector
from graft.engine import control_metrics, watcher
from graft.settings import Settings

path, registry = pathlib.Path(sys.argv[1]), prometheus.REGISTRY
watcher.POLL_SECONDS = control_metrics._SHARE_SECONDS = 0.02
watcher.Watcher(path, Settings(tree="star", nodes="auto", max_nodes=15, trunc=0.3)).start()
prometheus.Gauge("graft:setting", "", ["name", "value"]).labels("control", path).set(1)
control_metrics.collector().path = path
if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
    control_metrics.share()
    MultiProcessCollector(registry := prometheus.CollectorRegistry())
print(prometheus.start_http_server(0, "127.0.0.1", registry)[0].server_port, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mount/control.yaml"


@pytest.fixture(autouse=True)
def own_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextlib.contextmanager
def serving(path, temporary, **variables):
    """The server shares its spare folder with the test only if `temporary` is the test's."""
    temporary.mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(temporary)} | variables
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([*PYTHON, "-c", SERVER, path], env=environment, **pipes) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        wait_until(lambda: (metrics := remote.ask(url)) and remote.status_in(metrics))
        yield url


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(remote, "_ASK_SECONDS", 60)


@pytest.mark.parametrize("api_servers", ["one", "several"])
def test_ctl_reads_the_state_from_another_machine(path, tmp_path, ctl, api_servers):
    shared = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)} if api_servers == "several" else {}
    publish(path, "live 4\nnodes 7")
    with serving(path, tmp_path / "pod", **shared) as url:
        elsewhere = ["--url", url, "--control", str(tmp_path / "none/control.yaml")]
        code, report = ctl(*elsewhere)
        assert (code, "follows a control file, in a read-only folder" in report) == (0, True)
        assert "In effect: live: 4, nodes: 7, max_nodes: 15\n" in report

        publish(path, "tau 0.5")
        expected = "In effect: tau: 0.5, uncut_every: 4, nodes: auto, max_nodes: 15\n"
        wait_until(lambda: expected in ctl(*elsewhere)[1])
        publish(path, "nodes 5")
        wait_until(lambda: "refused the file. nodes must be auto" in ctl(*elsewhere)[1])

        code, report = ctl(*elsewhere, "nodes", "0")
        assert (code, "kubectl edit configmap" in report) == (1, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root writes where the server cannot")
def test_ctl_changes_a_folder_that_only_the_server_has_read_only(path, tmp_path, ctl):
    path.parent.mkdir(0o555)
    with serving(path, tmp_path / "container") as url:
        code, report = ctl("--url", url, "nodes", "3")
        assert (code, "has taken it" in report, "nodes: 3" in report) == (0, True, True)
        assert (ctl("--url", url, "nodes", "5")[0], b"nodes: 3" in path.read_bytes()) == (1, True)
        assert (ctl("--url", url, "reset")[0], path.exists()) == (0, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root writes where the server cannot")
def test_an_equal_file_is_not_taken_for_that_of_a_read_only_server(
    path, tmp_path, ctl, monkeypatch
):
    monkeypatch.setattr("graft.client.identity.HEARTBEAT_SECONDS", 0.2)
    publish(path, "nodes 7")
    (other := tmp_path / "other/control.yaml").parent.mkdir()
    other.write_text("nodes 7")
    with serving(path, tmp_path / "container") as url:
        code, report = ctl("--url", url, "--control", str(other), "nodes", "0")
    assert (code, "is not the one that watches" in report) == (1, True)
    assert ([*other.parent.iterdir()], other.read_text()) == ([other], "nodes 7")


def test_tune_runs_beside_the_server_and_names_what_it_cannot_keep(path, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    publish(path, "nodes 7")
    with serving(path, tmp_path) as url, Controls(path, url, "tune") as controls:
        controls.activate("nodes 3")
        assert Status.read(path).values["nodes"] == 3
        monkeypatch.setattr("graft.client.writer.write_atomically", refuse)  # for root too
        monkeypatch.setattr("graft.control.folder.state_of", lambda folder: "read-only")
        outcome = tune._outcome(controls, "nodes 3", code=0)
    assert "The best is: nodes 3" in outcome and "kubectl edit configmap" in outcome
    assert path.read_text() == "nodes 7"


def test_a_spare_folder_that_others_can_write_in_is_not_used(path):
    Watcher(path, Settings()).poll()  # whose folder is missing
    assert Status.read(path)
    places.spare(path, places.STATUS).parent.chmod(0o777)
    assert Status.read(path) is None
