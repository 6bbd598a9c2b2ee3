"""Run the watcher, with `graft ctl` as its client."""

import json
import logging
import os

import pytest

from graft.client import ctl as command
from graft.control.status import Status
from graft.engine import watcher
from graft.engine.watcher import Watcher
from graft.settings import Settings

BOOT = Settings(trunc=0.3)


@pytest.fixture
def running(watch):
    return watch(BOOT)


def polled(subject, times=2):
    for _ in range(times):
        subject.poll()
    return subject.settings


def test_the_file_overrides_the_boot_settings_while_it_exists(path):
    path.write_text("live 4")
    subject = Watcher(path, BOOT)
    assert subject.settings.live == 4
    path.write_text("tau 0.5")
    assert polled(subject) == Settings(trunc=0.5)
    path.unlink()
    assert polled(subject) == BOOT


def test_a_file_caught_while_it_is_written_is_passed_over(path):
    subject = Watcher(path, BOOT)
    for text in ("", "live 1", "live 12"):
        path.write_text(text)
        assert polled(subject, 1) == BOOT
    assert (polled(subject, 1).live, subject.status.refusals) == (12, 0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text("tau 7"),
        lambda path: path.write_bytes(bytes(10**7)),
        os.mkdir,
        os.mkfifo,
    ],
)
def test_a_bad_file_keeps_the_last_good_settings_with_one_log_line(
    path, caplog, monkeypatch, spoil
):
    monkeypatch.setattr(watcher, "logger", logging.getLogger(__name__))  # vLLM's does not propagate
    path.write_text("live 4")
    subject = Watcher(path, BOOT)
    path.unlink()
    spoil(path)
    assert polled(subject, 6).live == 4
    (line,) = caplog.messages
    status = Status.read(path)
    assert (status.refusals, status.values) == (1, {"live": 4})
    assert status.error in line


def test_a_bad_file_at_boot_leaves_the_boot_settings(path):
    path.write_text("{")
    assert Watcher(path, BOOT).settings == BOOT


def test_ctl_sets_shows_and_resets(path, ctl, running):
    assert ctl("off", "uncut_every", "8")[0] == 0
    assert ctl("LIVE", "2") == (0, "The server has taken it. In effect: live: 2\n")
    assert ctl("tau", "0.5")[0] == 0
    assert running.settings == Settings(trunc=0.5, uncut_every=8)
    assert "In effect: tau: 0.5, uncut_every: 8" in ctl()[1]
    assert (ctl("reset")[0], running.settings) == (0, BOOT)
    assert [each.name for each in path.parent.glob("control*")] == ["control.yaml.status"]


def test_ctl_checks_before_it_writes(path, ctl):
    path.write_text("live 4")
    code, report = ctl("tau", "2")
    assert (code, "from 0 to 1" in report, path.read_text()) == (1, True, "live 4")


def test_ctl_keeps_each_bad_file_that_it_replaces(path, ctl, running):
    path.write_text("tua: 0.2")
    assert ctl("off")[0] == 0
    path.write_text("tua: 0.3")
    assert ctl("off")[0] == 0
    kept = [path.with_name(f"control.yaml.{end}").read_text() for end in ("bad", "bad-2")]
    assert kept == ["tua: 0.2", "tua: 0.3"]


def test_ctl_says_when_no_server_answers(path, ctl, monkeypatch):
    assert ctl("--wait", "0", "off")[0] == command.NOT_TAKEN
    Watcher(path, BOOT).poll()  # a server that takes it, and stops
    assert ctl("--wait", "0", "off")[0] == command.NOT_TAKEN
    status = path.with_name("control.yaml.status")
    status.write_text(json.dumps(json.loads(status.read_text()) | {"time": 0}))
    monkeypatch.setattr("graft.control.heartbeat.HEARTBEAT_SECONDS", 0.05)
    assert "No server is watching" in ctl()[1]


def test_ctl_reports_the_servers_refusal(ctl, running):
    running.boot = Settings()
    code, report = ctl("tau", "0.2")
    assert (code, "Truncation is not on" in report) == (1, True)
