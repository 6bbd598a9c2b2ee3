"""`graft selftest` runs real tests, and its report says what failed and what did not run."""

import subprocess
import sys

import pytest

from graft.cli import main
from graft.selftest import command, parts

pytestmark = pytest.mark.emulated


def test_a_part_passes_on_the_emulator_which_the_report_owns_up_to(capsys):
    assert main(["selftest", "Top-K", "timing"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("# graft selftest: passed\n\nNo GPU was found")
    (row,) = (line.split("|")[2:4] for line in printed.splitlines() if line.startswith("| top-k"))
    assert int(row[0]) > 3 and int(row[1]) == 0
    assert "- timing did not run. It needs a GPU." in printed and "vLLM 0.36.0" in printed


def test_a_failure_a_crash_and_a_hang_are_each_reported(tmp_path, monkeypatch, capsys):
    bodies = {
        "wrong": "assert 1 + 1 == 3, 'the kernel is off'",
        "crash": "import os; os.abort()",
        "hang": "import time; time.sleep(60)",
        "right": "assert True",
    }
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"def test_it():\n    {body}\n")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/probe.py").touch()
    listed = {name: parts.Part(name, [f"test_{name}.py"]) for name in bodies}
    monkeypatch.setattr(parts, "listed", lambda: listed)
    monkeypatch.setattr(parts, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert main(["selftest", "wrong", "crash", "right"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("# graft selftest: FAILED") and "failed in right" not in printed
    assert "in wrong\n\n    test_it: AssertionError: the kernel is off" in printed
    assert "in crash\n\n    It ended with status -6." in printed
    monkeypatch.setattr(parts, "_LONGEST", 1)
    assert main(["selftest", "hang"]) == 1
    assert "It was stopped after 1 s." in capsys.readouterr().out


def test_with_no_experiment_mounted_it_names_the_overlay_and_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert main(["selftest", "attention"]) == 1
    printed = capsys.readouterr().out
    assert "nothing ran" in printed and "Add `-f compose/tree.yaml`." in printed


def test_an_unknown_part_is_refused(capsys):
    assert main(["selftest", "atention"]) == 1
    assert "There is no part 'atention'. Give any of dense-engine," in capsys.readouterr().err


def test_every_listed_test_exists_and_no_part_is_empty():
    tests = [each for part in parts.listed().values() for each in part.tests]
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", *tests]
    collected = subprocess.run(collect, cwd=parts.ROOT, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout + collected.stderr
    for part in parts.listed().values():
        assert any(each in collected.stdout for each in part.tests), part.name
