"""`graft ctl` and `graft status` name a folder that cannot be written in."""

import subprocess

import pytest

from graft.cli import main
from graft.client.ctl import NOT_TAKEN
from tests.control.config_map import PYTHON

API_PROCESS = """
import pathlib, sys
import prometheus_client
from graft.engine.control_metrics import collector

collector().path = pathlib.Path(sys.argv[1])
setting = prometheus_client.Gauge("graft:setting", "", ["name", "value"])
setting.labels("control", sys.argv[1]).set(1)
print(prometheus_client.start_http_server(0, "127.0.0.1")[0].server_port, flush=True)
sys.stdin.read()
"""
CLIENT = """
import sys
from graft import cli
from graft.client import ctl

ctl.DEFAULT_URL = sys.argv[1]
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.parametrize(("words", "code"), [(["off"], 1), (["reset"], 1), ([], NOT_TAKEN)])
def test_ctl_says_that_its_folder_is_read_only(path, no_server, words, code):
    path.write_text("live 4")
    path.parent.chmod(0o555)
    command = [*PYTHON, "-c", CLIENT, no_server, "ctl", "--control", path, *words]
    result = subprocess.run(command, capture_output=True, text=True)
    path.parent.chmod(0o755)
    assert f"The folder {path.parent} is read-only" in result.stdout + result.stderr
    assert (result.returncode, path.read_text()) == (code, "live 4")


def test_ctl_says_that_its_folder_is_gone(path, ctl):
    path.symlink_to("elsewhere/control.yaml")
    code, report = ctl("off")
    assert (code, f"The folder {path.parent}/elsewhere is gone" in report) == (1, True)
    path.unlink()
    path.parent.rmdir()
    code, report = ctl("off")
    assert (code, f"There is no folder {path.parent}" in report) == (1, True)


@pytest.mark.parametrize("state", ["read-only", "gone"])
def test_both_name_what_only_the_server_sees(tmp_path, ctl, capsys, monkeypatch, state):
    monkeypatch.setattr("graft.client.identity.HEARTBEAT_SECONDS", 0)
    mount = tmp_path / "mount"  # the server's view of the folder
    if state == "read-only":
        mount.mkdir(0o555)
    command = [*PYTHON, "-c", API_PROCESS, mount / "control.yaml"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        reports = [ctl("--url", url, "--wait", "0", *words) for words in ([], ["off"])]
        assert main(["status", url, "--seconds", "0.01"]) == 0
    cause = f"is {state} for the server"
    assert [(code, cause in report) for code, report in reports] == [(NOT_TAKEN, True), (1, True)]
    screen = " ".join(capsys.readouterr().out.split())
    assert cause in screen and "REFUSED" not in screen
