"""A comparison of tags leaves no container. A script stands in for docker, and logs its calls."""

import os
import subprocess
import sys

import pytest

from graft.client.ab.sides import Tags
from graft.errors import GraftError
from tests.servers import wait_until

DOCKER = """#!/bin/sh
case "$2" in
  ps) cat container ;;
  up) echo "$TAG" > container ;;
  rm) echo Removing >&2; : > container ;;
esac
echo "$2" >> calls
"""
RUN = """
import sys
from graft.client.ab.sides import Tags

with Tags(None) as tags:
    tags.activate("trees")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def container(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(DOCKER)
    (tmp_path / "docker").chmod(0o755)
    (tmp_path / "container").write_text("")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "container"


def test_a_killed_run_leaves_no_container(container):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", RUN], **pipes) as client:
        assert client.stdout.readline() and container.read_text() == "trees\n"
        client.kill()
    wait_until(lambda: container.read_text() == "", 60)


def test_a_second_run_is_refused_and_one_that_started_nothing_removes_nothing(container):
    with Tags(None), pytest.raises(GraftError, match="Another `graft ab`"), Tags(None):
        pass
    assert container.with_name("calls").read_text().split() == ["ps", "ps"]


def test_a_replaced_container_voids_the_run(container):
    with Tags(None) as tags:
        tags.activate("trees")
        tags.confirm()
        container.write_text("another\n")
        with pytest.raises(GraftError, match="void"):
            tags.confirm()
    assert container.read_text() == ""
