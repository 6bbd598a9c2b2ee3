"""`graft ab` and `graft tune` borrow a server, and can leave it changed in no way."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from graft.cli import main
from graft.client import identity, lease, remote
from graft.client.ab.sides import Controls
from graft.control import heartbeat
from graft.control.parser import parse
from graft.control.status import Status
from graft.control.trial import Trial
from graft.engine.control_metrics import ControlCollector
from graft.engine.watcher import Watcher
from graft.errors import GraftError
from graft.settings import Settings
from tests.client.ab.fake_server import fake_server
from tests.servers import wait_until

BOOT = Settings(tree="best-first", nodes="auto", max_nodes=63, trunc=0.3)
MINE = b"# mine\r\nNodes = 7\r\n"
TRIAL = Trial("1", "graft ab (process 1 on oak)", None, "nodes: 0")
HOLD = """
import sys, pathlib
from graft.client.ab.sides import Controls

controls = Controls(pathlib.Path(sys.argv[1]), "")
controls.activate("nodes 0")
print(flush=True)
sys.stdin.read()
controls.confirm()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("graft.engine.watcher.POLL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.02)
    monkeypatch.setattr(identity, "HEARTBEAT_SECONDS", 0.01)
    for module in ("graft.engine.lease", "graft.client.lease"):  # which a busy machine may need
        monkeypatch.setattr(f"{module}.LEASE_SECONDS", 60)


@contextlib.contextmanager
def metrics_of(control):
    registry, collector = CollectorRegistry(), ControlCollector()
    collector.path = control
    registry.register(collector)
    if control:
        setting = Gauge("graft:setting", "", ["name", "value"], registry=registry)
        setting.labels("control", control).set(1)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    with server.socket:
        yield f"http://127.0.0.1:{server.server_port}"
        server.socket.shutdown(0)
        server.shutdown()


@pytest.fixture
def url(path):
    with metrics_of(path) as address:
        yield address


@pytest.fixture
def server(path, watch):
    path.write_bytes(MINE)
    return watch(BOOT)


@pytest.fixture
def run(path, url, server):
    with Controls(path, url) as controls:
        controls.activate("nodes 15")
        yield controls


@pytest.fixture
def trial_file(path):
    return Path(f"{path}.trial")


def test_a_run_says_what_it_does_and_never_touches_the_file(path, url, server, capsys):
    before = path.stat()
    with Controls(path, url) as controls:
        assert f"changes the settings of the live server at {url}" in capsys.readouterr().err
        seen = []
        for side in ("tau 0.5", "nodes 0", "reset", "current", "nodes 15"):
            controls.activate(side)
            controls.confirm()
            seen.append((server.settings.nodes, server.settings.trunc))
    assert seen == [(7, 0.5), (0, 0.3), ("auto", 0.3), (7, 0.3), (15, 0.3)]
    assert (server.settings.nodes, path.stat().st_ctime_ns) == (7, before.st_ctime_ns)
    assert {each.name for each in path.parent.glob("control*")} == {
        "control.yaml",
        "control.yaml.status",
    }


def test_a_second_run_and_a_change_are_refused_by_name(path, url, server, run, ctl, capsys):
    name = f"graft ab (process {os.getpid()} on "
    with pytest.raises(GraftError) as refusal:
        Controls(path, url, "tune")
    code, report = ctl("tau", "0.5")
    assert (name in str(refusal.value), code, name in report) == (True, 1, True)
    assert f"These are on trial by {name}" in ctl()[1]
    assert main(["status", url, "--seconds", "0.01"]) == 0
    assert f"on trial by {name}" in " ".join(capsys.readouterr().out.split())
    run.confirm()
    assert (server.settings.nodes, path.read_bytes()) == (15, MINE)


def test_of_two_runs_that_start_at_once_one_is_refused(path, url, server):
    with Controls(path, url) as first, Controls(path, url, "tune") as second:
        first.activate("nodes 3")
        with pytest.raises(GraftError, match=r"graft ab .* is trying settings"):
            second.activate("nodes 1")
        second.__exit__()
        first.confirm()


@pytest.mark.parametrize(
    ("words", "nodes"), [("nodes 0", 0), ("off", 7), ("reset", "auto"), ("--force nodes 3", 3)]
)
def test_an_off_switch_wins_and_voids_the_run(path, server, run, ctl, words, nodes):
    code, report = ctl(*words.split())
    assert (code, "ended the run of graft ab" in report) == (0, True)
    for step in (run.confirm, lambda: run.activate("nodes 1"), lambda: run.keep("nodes 1")):
        with pytest.raises(GraftError, match=r"void, since .*control\.yaml was changed"):
            step()
    assert server.settings.nodes == nodes


def test_reset_ends_a_run_that_has_no_file_under_it(path, url, watch, ctl):
    server = watch(BOOT)
    with Controls(path, url) as run:
        run.activate("nodes 0")
        assert (ctl("reset")[0], server.settings) == (0, BOOT)
        with pytest.raises(GraftError, match="someone ended the run"):
            run.confirm()


def test_an_edit_voids_the_run_even_if_it_is_taken_back(path, server, run):
    for content, nodes in ((b"nodes 1", 1), (MINE, 7)):
        path.write_bytes(content)
        wait_until(lambda nodes=nodes: server.settings.nodes == nodes)
    with pytest.raises(GraftError, match="void"):
        run.confirm()


def test_a_restart_ignores_the_trial_and_voids_the_run(server, run, watch):
    server.stopped.set()
    assert watch(BOOT).settings.nodes == 7
    with pytest.raises(GraftError, match="void, since the server was restarted"):
        run.confirm()


def test_a_suspended_run_loses_the_server_and_knows_it(path, server, monkeypatch):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLD, path], **pipes) as client:
        assert client.stdout.readline() and server.settings.nodes == 0
        client.send_signal(signal.SIGSTOP)
        try:
            monkeypatch.setattr("graft.engine.lease.LEASE_SECONDS", 0.1)
            wait_until(lambda: server.settings.nodes == 7)
        finally:
            client.send_signal(signal.SIGCONT)
        assert b"The run is void" in client.communicate()[1]
    assert (server.settings.nodes, path.read_bytes()) == (7, MINE)


@pytest.mark.parametrize("content", [TRIAL.encode(), b"", b'{"run": 1}'])
def test_what_a_dead_run_left_does_not_stop_the_next(
    path, url, server, trial_file, monkeypatch, content
):
    trial_file.write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "LEASE_SECONDS", -0.9)  # waits a tenth of a second
        controls = Controls(path, url)
    with controls:
        controls.activate("nodes 3")
        assert server.settings.nodes == 3


def test_an_ended_trial_stays_ended_if_its_file_cannot_be_deleted(path, trial_file, monkeypatch):
    server = Watcher(path, BOOT)
    trial_file.write_bytes(TRIAL.encode())
    server.poll()
    assert server.settings.nodes == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *file, **options: None)
        patch.setattr("graft.engine.lease.LEASE_SECONDS", 0)
        server.poll()
    trial_file.write_bytes(Trial(**vars(TRIAL) | {"beat": 1}).encode())
    server.poll()
    assert server.settings == BOOT


def test_data_parallel_engines_share_a_name_and_take_and_drop_a_trial_together(path, trial_file):
    engines = first, second = Watcher(path, BOOT), Watcher(path, BOOT)
    assert first.status.server == second.status.server
    trial_file.write_bytes(TRIAL.encode())
    for engine in engines:
        engine.poll()
        assert Status.read(path).trial["turn"] is None
    first.poll()
    assert (Status.read(path).trial["turn"], second.settings.nodes) == (0, 0)
    Watcher(path, BOOT)  # a third one starts
    for engine in engines:
        engine.poll()
        assert engine.settings == BOOT


def test_settings_that_only_the_server_refuses_leave_the_files_in_effect(path, server, run):
    server.boot = Settings(trunc=0.3)
    with pytest.raises(GraftError, match=r"cannot take 'nodes 3'\. The nodes are fixed"):
        run.activate("nodes 3")
    assert (server.settings.nodes, Status.read(path).error) == (7, None)


def test_only_keeping_writes_the_file(path, server, run):
    run.keep("tau 0.5")
    assert parse(path.read_bytes()) == {"nodes": 7, "tau": 0.5}
    assert (server.settings.nodes, server.settings.trunc, server.status.trial) == (7, 0.5, None)


@pytest.fixture(params=["it watches its own", "it watches no file", "answered 404", "No usable"])
def other(request, path, no_server):
    """Give the URL of a server that does not show that it watches `path`, and the message."""
    (theirs := path.with_name("theirs.yaml")).write_bytes(MINE)
    Watcher(theirs, BOOT).poll()
    if request.param == "No usable":
        yield no_server, request.param
    elif request.param == "answered 404":  # a proxy that hides /metrics
        with fake_server() as (url, _):
            yield url, request.param
    else:
        with metrics_of(theirs if "own" in request.param else None) as url:
            yield url, request.param


def test_a_run_refuses_the_url_of_another_server(path, server, other, trial_file):
    with pytest.raises(GraftError, match=other[1]), Controls(path, other[0]):
        pass
    assert (server.settings.nodes, trial_file.exists()) == (7, False)


def test_ctl_refuses_the_url_of_another_server(path, server, run, other, ctl):
    for words in ("nodes 0", "reset"):
        code, report = ctl("--url", other[0], words)
        assert (code, other[1] in report, path.read_bytes()) == (1, True, MINE)
    assert "nodes: 15" not in ctl("--url", other[0])[1]
    run.confirm()


def test_ctl_changes_the_server_that_its_url_names(path, server, url, ctl):
    assert (ctl("--url", url, "nodes 0")[0], server.settings.nodes) == (0, 0)
    assert f"{path}: nodes: 0\nIn effect: " in ctl("--url", url)[1]


@pytest.mark.parametrize("seconds", [10, -10, 86400])
def test_a_clock_that_is_off_finds_the_server_only_while_it_runs(
    path, server, url, ctl, monkeypatch, seconds
):
    clock = SimpleNamespace(**vars(time) | {"time": lambda: time.time() + seconds})
    monkeypatch.setattr(heartbeat, "time", clock)
    monkeypatch.setattr("graft.engine.watcher.HEARTBEAT_SECONDS", 0.02)
    wait_until(lambda: remote.status_in(remote.fetch(url, 30)))  # the API server's is off too
    assert (ctl("--url", url, "nodes 3")[0], ctl()[0], server.settings.nodes) == (0, 0, 3)
    with Controls(path, url) as controls:
        controls.activate("nodes 1")
        assert server.settings.nodes == 1

    monkeypatch.setattr(server.status, "write", lambda path: None)
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.05)
    wait_until(lambda: "No server is watching" in ctl()[1], 30)


def test_the_metrics_tell_a_remote_client_of_the_chain(server, url, ctl):
    assert ctl("chain", "max_nodes", "15")[0] == 0
    values = remote.status_in(remote.fetch(url, 30)).values
    assert (values["nodes"], values["max_nodes"]) == ("chain", 15)
