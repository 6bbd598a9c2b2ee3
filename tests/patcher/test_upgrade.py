"""vLLM's version is the same wherever it stands, and one command changes it."""

import os
import re
import shutil

import pytest

from graft.patcher.plan import PINNED_VERSION
from scripts.upgrade import ROOT, main, pins
from tests.patcher.copies import contents, edit, write_files

BUILD_FILES = {
    ".env.example",
    "Dockerfile",
    "Makefile",
    "compose.yaml",
    "graft/patcher/plan.py",
    "pyproject.toml",
}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for file in {*BUILD_FILES, "README.md"}:
        (tmp_path / "checkout" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / "checkout" / file)
    write_files(tmp_path, {"bin/make": '#!/bin/sh\necho "$@" >> ../made\nexit ${FAIL:-0}\n'})
    (tmp_path / "bin/make").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path / "checkout"


def test_every_file_names_the_pinned_version():
    found = {(path.relative_to(ROOT).as_posix(), match[2]) for path, match in pins(ROOT)}
    assert {each for each in found if each[1] != PINNED_VERSION} == set()
    assert {file for file, _ in found} >= BUILD_FILES
    assert f"\nvllm=={PINNED_VERSION} " in (ROOT / "requirements.lock").read_text()


def test_one_command_rewrites_them_all_and_can_be_undone(checkout):
    original = contents(checkout)
    assert main(["10.20.30rc1"], checkout) == 0
    assert not [file for file in BUILD_FILES if PINNED_VERSION in (checkout / file).read_text()]
    assert {match[2] for _, match in pins(checkout)} == {"10.20.30rc1"}
    assert (checkout.parent / "made").read_text() == "lock\n"
    assert (main([f"v{PINNED_VERSION}"], checkout), contents(checkout)) == (0, original)


def test_a_figure_keeps_its_version(checkout):
    page = "It patches vLLM\n{}.\n\nThe figures are from one GPU,\nwith vLLM 1.0.0.\n"
    write_files(checkout, {"docs/any.md": page.format("1.0.0")})
    main(["2.0.0"], checkout)
    assert (checkout / "docs/any.md").read_text() == page.format("2.0.0")


def test_a_wrong_version_changes_nothing_and_a_failed_lock_fails(checkout, monkeypatch):
    original = contents(checkout)
    with pytest.raises(SystemExit):
        main(["newest"], checkout)
    assert contents(checkout) == original
    monkeypatch.setenv("FAIL", "1")
    assert main(["2.0.0"], checkout) == 1


@pytest.fixture
def wheels(checkout, root, tmp_path):
    """Fake a uv that links to the pinned vLLM or to a newer one, and knows no other."""
    newer = shutil.copytree(root, tmp_path / "newer/vllm")
    edit(newer / "_version.py", PINNED_VERSION, "9.0.0")
    uv = f"""#!/bin/sh
shift $(($# - 2)); mkdir -p "$1"
case $2 in
    vllm=={PINNED_VERSION}) ln -sfn {root} "$1/vllm";;
    vllm|vllm==9.0.0) ln -sfn {newer} "$1/vllm";;
    *) exit 1;;
esac
"""
    write_files(checkout, {".venv/bin/uv": uv})
    (checkout / ".venv/bin/uv").chmod(0o755)
    return newer


@pytest.mark.parametrize("argv, code", [(["--check"], 1), (["9.0.0"], 0)])
def test_the_check_and_the_move_show_the_diff_of_two_wheels(checkout, wheels, capsys, argv, code):
    edit(wheels / "logger.py", "def init_logger(", "def init_logger(first, ")
    assert main(argv, checkout) == code
    report = capsys.readouterr().out
    assert f"From vLLM {PINNED_VERSION} to 9.0.0" in report and "\nFindings: 1\n" in report
    assert re.search(
        r"@@ vllm/logger.py:(\d+)\n.* def init_logger\(name.*\n\+ *\1 def init_", report
    )
    assert {match[2] for _, match in pins(checkout)} == {PINNED_VERSION if code else "9.0.0"}


def test_the_check_passes_only_with_nothing_to_move_to(checkout, wheels, capsys):
    assert main(["--check", PINNED_VERSION], checkout) == 0
    assert main(["--check"], checkout) == 1
    assert capsys.readouterr().out.count("Findings: 0") == 2
    assert main(["--check", "8.0.0"], checkout) == 1
    assert "could not install vllm==8.0.0" in capsys.readouterr().err
