"""Check the exit code that Docker's restart policy sees."""

import subprocess
import sys

import pytest

SUPERVISOR = [sys.executable, "-m", "graft.launch.supervisor", "sh", "-c"]


@pytest.mark.parametrize(("script", "code"), [("exit 0", 1), ("exit 2", 2), ("kill -9 $$", 137)])
def test_a_server_that_ends_by_itself_has_failed(script, code):
    assert subprocess.run([*SUPERVISOR, script]).returncode == code


def test_a_stop_reaches_the_server_and_is_a_success():
    script = "trap 'echo stopped; exit 0' TERM; sleep 0.2; echo up; while :; do sleep 0.05; done"
    with subprocess.Popen([*SUPERVISOR, script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "up\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("stopped\n", 0)
