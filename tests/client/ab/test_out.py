"""A run's results are never lost to its --out."""

import json
import resource
import subprocess
import tempfile

import pytest

from graft.cli import main
from graft.client.ab import report
from tests.client.ab.fake_server import fake_server
from tests.control.config_map import PYTHON


@pytest.fixture
def ab(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    monkeypatch.setattr("graft.client.ab.plots.svg", lambda *words: "")  # slow to draw
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(*flags, meanwhile=lambda: None):
        once = iter([meanwhile])
        words = f"--out {tmp_path}/out --rounds 2 --requests 1 --concurrency 1 --prompts edit"
        with fake_server(lambda: next(once, lambda: None)()) as (url, _):
            return main(["ab", url, url, *words.split(), *flags]), capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("command", "mode", "room", "cause"),
    [("ab URL URL", 0o555, -1, "Permission denied"), ("tune --url URL", 0o755, 4096, "too large")],
)
def test_a_read_only_or_full_folder_is_refused_before_any_request(
    tmp_path, command, mode, room, cause
):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    (out := tmp_path / "out").mkdir(mode)
    with fake_server(heard=(heard := [])) as (url, _):
        words = [*PYTHON, "-B", "-m", "graft", *command.replace("URL", url).split(), "--out", out]
        result = subprocess.run(words, capture_output=True, text=True, preexec_fn=limit)
    assert (result.returncode, heard, [*out.iterdir()]) == (1, [], [])
    assert f"cannot be written in {out}" in result.stderr and cause in result.stderr


def test_a_folder_that_fails_during_the_run_loses_neither_verdict_nor_files(ab, tmp_path):
    def spoil():
        (tmp_path / "out").rmdir()
        (tmp_path / "out").touch()

    code, printed = ab(meanwhile=spoil)
    (spare,) = tmp_path.glob("graft-ab-*")
    assert (code, "Speed: " in printed.out, f"They are in {spare}" in printed.err) == (
        1,
        True,
        True,
    )
    assert json.loads((spare / "ab.json").read_text())["failed"] == [0, 0]


def test_two_runs_at_once_keep_both_results(ab, tmp_path):
    _, printed = ab("--seed", "1", meanwhile=lambda: ab("--seed", "2"))
    out = tmp_path / "out"
    stored = [json.loads((out / name).read_text()) for name in ("ab.json", "ab-2.json")]
    assert [each["options"]["seed"] for each in stored] == [2, 1]
    assert "seed 2" in (out / "ab.html").read_text() and "seed 1" in (out / "ab-2.html").read_text()
    assert f"Written: {out}/ab-2.json and {out}/ab-2.html" in printed.out


def test_a_closed_terminal_does_not_lose_the_files(ab, tmp_path, monkeypatch):
    def closed(*words, **options):
        raise BrokenPipeError

    monkeypatch.setattr(report, "print", closed, raising=False)
    assert ab()[0] == 1
    assert {each.name for each in (tmp_path / "out").iterdir()} == {"ab.json", "ab.html"}
