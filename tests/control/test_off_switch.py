"""No earlier change, other writer or dead server stands in the way of the next change."""

import json
import multiprocessing
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from graft.client import writer
from graft.client.ctl import NOT_TAKEN
from graft.control.parser import parse, values_of
from graft.control.status import Status
from graft.engine import control as feature
from graft.engine.watcher import Watcher
from graft.errors import GraftError
from graft.settings import Settings

TREE = Settings(tree="best-first", nodes="auto", max_nodes=63)
BOTH = Settings(tree="best-first", nodes="auto", max_nodes=63, trunc=0.3)
MINE = b"# mine\r\nMax-Nodes = 31\r\n"


def files(path):
    """Return the control file and whatever lies beside it, except the status."""
    found = path.parent.iterdir()
    return {each.name: each.read_bytes() for each in found if ".status" not in each.name}


@pytest.fixture(params=["in its folder", "on /metrics"])
def tree_server(request, watch):
    def start():
        started = watch(TREE)
        if request.param == "on /metrics":  # where it does not tell what it would refuse
            started.status.boot = None
            started.status.write(started.path.with_name("scratch"))
            started.path.with_name("scratch.status").replace(f"{started.path}.status")
        return started

    return start


@pytest.mark.parametrize("content", [None, MINE, b"tau 0\nnodes 7\n", b"{"])
@pytest.mark.parametrize("words", ["off", "nodes 5"])
def test_a_refused_change_leaves_the_file_as_it_was(path, ctl, tree_server, content, words):
    if content:
        path.write_bytes(content)
    tree_server()
    before = files(path), Status.read(path).error
    assert ctl(words)[0] == 1
    assert (files(path), Status.read(path).error) == before


def test_off_on_a_tree_server_points_to_a_switch_that_works(path, ctl, tree_server):
    server = tree_server()
    assert "run `graft ctl nodes 0`" in ctl("off")[1]
    assert (ctl("nodes 0")[0], server.settings.nodes) == (0, 0)


def test_a_change_is_refused_without_waiting_for_the_server(path, ctl, watch):
    watch(TREE)
    assert (ctl("--wait", "0", "off")[0], files(path)) == (1, {})


@pytest.mark.parametrize("content", [None, MINE])
def test_an_interrupt_leaves_the_file_as_it_was(path, ctl, monkeypatch, content):
    def interrupt(seconds):
        raise KeyboardInterrupt

    if content:
        path.write_bytes(content)
    before = files(path)
    monkeypatch.setattr(writer, "time", SimpleNamespace(monotonic=time.monotonic, sleep=interrupt))
    assert (ctl("off")[0], files(path)) == (130, before)


def test_a_refusal_does_not_undo_an_edit_made_meanwhile(path, monkeypatch):
    def refuse_and_edit(seconds):
        Watcher(path, TREE).poll()
        path.write_bytes(MINE)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=refuse_and_edit)
    monkeypatch.setattr(writer, "time", clock)
    held = writer.held(path, lambda: Status.read(path))
    with pytest.raises(GraftError, match="Truncation is not on"), held as file:
        file.put(b"off", 60)
    assert path.read_bytes() == MINE


SPOILT = [
    b"max_nodes: 31\ntau: 0.0\n",
    b"live 4\nuncut_every 8\nmax_nodes 31",
    b"nodes 63\nmax_nodes 31\ntau 0.3\nlive 4",
    b"tua 0.2\nmax_nodes 31",
    b"tau 7\nnodes [1]\nmax_nodes 31",
]


@pytest.mark.parametrize("content", SPOILT)
def test_the_switch_drops_only_what_the_server_cannot_use(path, ctl, tree_server, content):
    tree_server()
    path.write_bytes(content)
    code, report = ctl("nodes 0")
    assert (code, parse(path.read_bytes())) == (0, {"nodes": 0, "max_nodes": 31})
    assert "is kept as control.yaml.bad" in report
    assert files(path)["control.yaml.bad"] == content


def test_a_cap_over_the_boots_is_dropped(path, ctl, tree_server):
    path.write_text("max_nodes 127")
    tree_server()
    assert (ctl("nodes 0")[0], parse(path.read_bytes())) == (0, {"nodes": 0})


def test_a_change_that_mends_the_file_drops_nothing(path, ctl, watch):
    path.write_text("nodes 15\nmax_nodes 7")
    server = watch(TREE)
    assert (ctl("max_nodes 31")[0], server.settings.nodes) == (0, 15)
    assert list(files(path)) == ["control.yaml"]


@pytest.mark.parametrize("content", SPOILT)
def test_a_restart_keeps_the_good_settings_of_a_refused_file(path, content):
    path.write_bytes(content)
    server = Watcher(path, TREE)
    for _ in range(3):
        server.poll()
    status = Status.read(path)
    assert status.values == values_of(server.settings) == {"nodes": "auto", "max_nodes": 31}
    assert (bool(status.error), status.refusals, path.read_bytes()) == (True, 1, content)


def test_changes_made_at_once_all_hold(path, ctl, watch):
    server = watch(BOTH)
    requests = ["tau 0.5", "nodes 5", "nodes 7", "uncut_every 8", "max_nodes 31"]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert [code for code, _ in pool.map(ctl, requests)] == [0, 1, 0, 0, 0]
    assert values_of(server.settings) == {"tau": 0.5, "uncut_every": 8, "nodes": 7, "max_nodes": 31}
    assert list(files(path)) == ["control.yaml"]


def test_a_link_stays_a_link_and_its_file_keeps_its_mode_and_owner(path, ctl, tree_server):
    target = path.parent / "kept/real.yaml"
    target.parent.mkdir()
    target.write_bytes(MINE)
    target.chmod(0o640)
    owner = os.getuid() or 1234  # root must not take it over
    os.chown(target, owner, -1)
    path.symlink_to("kept/real.yaml")
    server = tree_server()

    assert (ctl("off")[0], target.read_bytes()) == (1, MINE)
    assert (ctl("nodes 7")[0], parse(target.read_bytes())) == (0, {"nodes": 7, "max_nodes": 31})
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_uid) == (0o640, owner)
    assert (ctl("reset")[0], target.exists(), server.settings) == (0, False, TREE)
    assert (ctl("nodes 0")[0], target.exists(), path.is_symlink()) == (0, True, True)


@pytest.mark.parametrize("words", ["off", "reset"])
def test_a_link_to_something_other_than_a_file_is_left_alone(path, ctl, words):
    os.mkfifo(path.with_name("pipe"))
    path.symlink_to("pipe")
    code, report = ctl(words)
    assert (code, "is not a regular file" in report, path.is_fifo()) == (1, True, True)


def test_a_dead_servers_last_status_is_no_answer(path, ctl):
    Watcher(path, TREE).poll()
    assert Status.read(path).digest is None  # which is what `reset` waits for
    assert ctl("--wait", "0.2", "reset")[0] == NOT_TAKEN


def test_a_live_server_answers_a_change_that_changes_nothing(ctl, watch):
    watch(TREE)
    assert ctl("reset")[0] == 0


def test_a_stored_status_with_only_the_first_fields_opens(path):
    fields = {"values": {"live": 4}, "digest": None, "error": None, "refusals": 2}
    document = {"version": 1, "time": 1, **fields}
    path.with_name("control.yaml.status").write_text(json.dumps(document))
    assert Status.read(path) == Status(**fields)


def test_a_watcher_that_loses_its_parent_withdraws(path, monkeypatch):
    server = Watcher(path, TREE, os.getppid())
    server.poll()
    assert Status.read(path)
    monkeypatch.setattr(os, "getppid", lambda: -1)
    server.poll()
    assert (server.stopped.is_set(), list(path.parent.iterdir())) == (True, [])


def send_api_process(results):
    results.put(feature._api_process())


@pytest.mark.parametrize(
    ("name", "has_one"), [("EngineCore", True), ("EngineCore_DP1", True), ("a script", False)]
)
def test_only_an_engine_in_a_process_of_its_own_depends_on_its_parent(name, has_one):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    process = context.Process(target=send_api_process, args=[results], name=name)
    process.start()
    assert results.get(timeout=120) == (os.getpid() if has_one else None)
    process.join()
    assert feature._api_process() is None
