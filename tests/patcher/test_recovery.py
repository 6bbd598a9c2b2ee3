"""Run `graft patch` on a vLLM that was patched before: by another graft, by hand, or right now."""

import dataclasses
import errno
import fcntl
import json
import subprocess
import sys
from pathlib import Path

import pytest

from graft.cli import main
from graft.patcher import Patch
from graft.patcher.package import Package
from graft.patcher.patch import MARKER
from graft.patcher.plan import is_applied, make_plan
from tests.patcher.copies import (
    FILES,
    PATCHES,
    RUNNER,
    contents,
    edit,
    write_files,
    write_installers_record,
)


def test_revert_restores_every_byte_and_the_mode(root, patch):
    (root / RUNNER).chmod(0o640)
    original = contents(root)
    patch()
    assert contents(root) != original
    assert patch("--revert")[0] == 0
    assert contents(root) == original
    assert (root / RUNNER).stat().st_mode & 0o777 == 0o640


def test_changed_and_withdrawn_patches_leave_no_trace(root, patch):
    patch()
    current = contents(root)
    older = {
        "attach": dataclasses.replace(PATCHES["attach"], insert="pass", where="before"),
        "withdrawn": Patch(file="_version.py", anchor="version: str\n", where="after", insert="0"),
    }
    make_plan(Package(root), older).write()
    assert not is_applied(Package(root), "attach", PATCHES["attach"])
    assert patch()[0] == 0
    assert contents(root) == current


def test_the_next_run_mends_one_that_was_killed(root, patch):
    original = contents(root)
    patch()
    whole = contents(root)
    die_at_second_file = f"""
import os, pathlib, graft.cli
steps = [pathlib.Path.replace, lambda *paths: os._exit(9)]
pathlib.Path.replace = lambda *paths: steps.pop(0)(*paths)
graft.cli.main(["patch", "--root", {str(root)!r}])
"""
    for flags, expected in (([], whole), (["--revert"], original)):
        patch("--revert")
        assert subprocess.run([sys.executable, "-c", die_at_second_file]).returncode == 9
        assert contents(root) not in (original, whole)
        assert patch(*flags)[0] == 0
        assert contents(root) == expected


def test_a_damaged_block_is_reported_and_kept(root, patch):
    patch()
    edit(root / RUNNER, f"{MARKER}end attach", "# gone")
    damaged = contents(root)
    code, report = patch("--revert")
    assert (code, contents(root)) == (1, damaged)
    assert "lost its partner" in report


@pytest.mark.parametrize("flags", [[], ["--revert"]])
def test_a_vllm_that_the_first_release_patched_is_taken_over(root, patch, flags):
    patch(*flags)
    expected = contents(root)
    patch("--revert")
    blocks = json.loads(Path(__file__).with_name("first_release.json").read_text())
    for file, line, block in blocks:  # in the order of their lines
        lines = (root / file).read_text().splitlines(keepends=True)
        lines.insert(line - 1, block)
        (root / file).write_text("".join(lines))
    assert sum(text.count(b"graft:begin") for text in contents(root).values()) == len(blocks) > 0
    assert patch(*flags)[0] == 0
    assert contents(root) == expected


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("has_patches", [True, False])
def test_an_older_vllm_that_an_older_graft_patched_is_reverted(
    tmp_path, monkeypatch, capsys, is_installed, has_patches
):
    blocks = json.loads(Path(__file__).with_name("blocks_for_0_35.json").read_text())
    assert any("mask_rows" in block for _, block in blocks) and "mask_rows" not in PATCHES
    stock = {"_version.py": "__version__ = '0.35.0'\n"} | {file: "# first\n" for file, _ in blocks}
    patched = dict(stock)
    for number, (file, block) in enumerate(blocks):
        stock[file] += f"line = {number}\n"
        patched[file] += f"{block}line = {number}\n"
    root = write_files(tmp_path / "vllm", patched)
    if is_installed:
        write_installers_record(root)
    copies = {file.replace(".py", "_backup.py"): patched[file] for file, _ in blocks}
    write_files(root, copies)
    if not has_patches:
        monkeypatch.setattr("graft.patcher.patch.shipped_patches", dict)

    assert main(["patch", "--revert", "--root", str(root)]) == 0

    assert contents(root) == {root / file: text.encode() for file, text in (stock | copies).items()}
    assert capsys.readouterr().out.count("restored ") == len(copies)


@pytest.mark.parametrize("flags", [[], ["--revert"]])
def test_an_edit_inside_a_block_is_shown_as_it_is_dropped(root, patch, flags):
    patch()
    assert "dropped" not in patch(*flags)[1]
    expected = contents(root)
    patch()
    edit(root / RUNNER, "graft_hooks.attach(self)", "print('mine')")
    assert "would drop" in patch("--check")[1]

    code, report = patch(*flags)

    assert (code, contents(root), report.count("dropped")) == (0, expected, 1)
    assert f"dropped a change in {RUNNER}: the block attach was edited" in report
    assert "+         print('mine')" in report


def test_a_broken_script_does_not_block_a_revert(root, patch, monkeypatch):
    original = contents(root)
    patch()
    monkeypatch.delattr("graft.patches.attach.PATCH")
    assert (patch("--revert")[0], contents(root)) == (0, original)


def test_a_second_patcher_waits_and_plans_from_what_the_first_left(root):
    original = contents(root)
    revert = [sys.executable, "-m", "graft", "patch", "--revert", "--root", root]
    with Package(root).locked():
        second = subprocess.Popen(revert, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert "waiting for another patcher" in second.stderr.readline()
        make_plan(Package(root), PATCHES).write()
    report, _ = second.communicate()
    assert (second.returncode, report.count("restored "), contents(root)) == (
        0,
        len(FILES),
        original,
    )


def test_a_folder_that_cannot_be_locked_is_patched_with_a_warning(patch, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    code, report = patch()
    assert (code, report.count("patched "), "cannot lock" in report) == (0, len(FILES), True)
