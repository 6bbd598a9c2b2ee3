"""`graft patch`, on copies of the real vLLM's files."""

import dataclasses
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from graft.cli import main
from graft.patcher import Patch
from graft.patcher.package import Package
from graft.patcher.patch import MARKER, shipped_patches, unpatched
from graft.patcher.plan import is_applied, make_plan

PATCHES = shipped_patches()
RUNNER = PATCHES["attach"].file
FILES = {patch.file for patch in PATCHES.values()}


@pytest.fixture
def root(tmp_path):
    installed = Package.find()
    for file in {*FILES, "_version.py"}:
        (tmp_path / "vllm" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "vllm" / file).write_bytes(unpatched(installed.read(file)).encode())
    return tmp_path / "vllm"


@pytest.fixture
def patch(root, capsys):
    def run(*flags):
        code = main(["patch", "--root", str(root), *flags])
        return code, "".join(capsys.readouterr())

    return run


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_second_run_changes_nothing(root, patch):
    assert patch()[1].count("patched ") == len(FILES)
    assert all(is_applied(Package(root), *item) for item in PATCHES.items())
    inodes = {path: path.stat().st_ino for path in contents(root)}
    assert patch() == (0, f"Files changed in {root}: 0\n")
    assert {path: path.stat().st_ino for path in contents(root)} == inodes


def test_revert_restores_every_byte_and_the_mode(root, patch):
    (root / RUNNER).chmod(0o640)
    original = contents(root)
    patch()
    assert contents(root) != original
    assert patch("--revert")[0] == 0
    assert contents(root) == original
    assert (root / RUNNER).stat().st_mode & 0o777 == 0o640


def test_check_and_diff_write_nothing(root, patch):
    original = contents(root)
    code, report = patch("--check")
    assert (code, report.count("would apply")) == (0, len(PATCHES))
    code, diff = patch("--diff")
    assert (code, contents(root)) == (0, original)
    assert f"+++ b/{RUNNER}" in diff and "+        graft_hooks.attach(self)\n" in diff
    patch()
    assert patch("--diff") == (0, "")
    assert "would apply" not in patch("--check")[1]


@pytest.mark.parametrize("flags", [[], ["--check"], ["--diff"]])
def test_drift_lists_every_failing_patch_and_leaves_vllm_alone(root, patch, flags):
    edit(
        root / RUNNER, "hidden_states, input_batch, grammar_output", "states, input_batch, grammar"
    )
    edit(root / RUNNER, PATCHES["attach"].anchor, PATCHES["attach"].anchor * 2)
    (root / PATCHES["admit"].file).unlink()
    edit(root / "_version.py", "'0.35.0'", "'0.36.0'")
    drifted = contents(root)

    code, report = patch(*flags)

    assert (code, contents(root)) == (1, drifted)
    assert "vLLM is version 0.36.0, and the patches are for 0.35.0" in report
    assert f"after_sample: {RUNNER}: 0 matches" in report
    assert "|             states, input_batch, grammar\n" in report
    assert f"attach: {RUNNER}: 2 matches" in report
    assert f"admit: {PATCHES['admit'].file}: 0 matches, the file is gone" in report
    assert "before_forward" not in report


def test_a_build_tag_is_the_same_version(root, patch):
    edit(root / "_version.py", "'0.35.0'", "'0.35.0+cu129'")
    assert patch()[0] == 0


def test_a_result_that_does_not_compile_is_a_problem(root):
    broken = dataclasses.replace(PATCHES["attach"], insert="graft_hooks.attach(")
    (problem,) = make_plan(Package(root), {"attach": broken}).problems
    assert problem.startswith(f"attach: {RUNNER}: the result does not compile")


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


def test_a_hard_linked_file_is_replaced_and_its_bytecode_dropped(root, patch, tmp_path):
    os.link(root / RUNNER, tmp_path / "in-the-installers-cache")
    bytecode = (root / RUNNER).parent / "__pycache__/model_runner.cpython-312.pyc"
    bytecode.parent.mkdir()
    bytecode.touch()
    patch()
    assert MARKER not in (tmp_path / "in-the-installers-cache").read_text()
    assert not bytecode.exists()


def test_a_damaged_block_is_reported_and_kept(root, patch):
    patch()
    edit(root / RUNNER, f"{MARKER}end attach", "# gone")
    damaged = contents(root)
    code, report = patch("--revert")
    assert (code, contents(root)) == (1, damaged)
    assert "lost its partner" in report


def test_a_wrong_root_is_named(tmp_path, capsys):
    assert main(["patch", "--root", str(tmp_path)]) == 1
    assert f"{tmp_path} is not vLLM's package folder" in capsys.readouterr().err


def test_vllm_is_found_without_being_imported(root):
    (root / "__init__.py").write_text("raise SystemExit('imported')")
    command = [Path(sys.executable), "-m", "graft", "patch", "--check"]
    report = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root.parent)})
    assert f"Files to change in {root}: {len(FILES)}" in report.decode()


@pytest.mark.parametrize("seed", range(5))
def test_any_insertions_revert_to_the_same_bytes(root, seed):
    generator = random.Random(seed)
    lines = [f"x{i} = 'é{i}'  # \f\t\n" + generator.choice(["", "\n", "\r\n"]) for i in range(12)]
    (root / "any.py").write_bytes("".join(lines).encode() + b"last = 1")
    original = contents(root)
    anchors = generator.choices([line[: line.index("\n") + 1] for line in lines], k=8)
    patches = {
        f"p{i}": Patch(
            file="any.py",
            anchor=anchor,
            where=generator.choice(["before", "after"]),
            insert="0\n\n1",
        )
        for i, anchor in enumerate(anchors)
    }
    make_plan(Package(root), patches).write()
    assert all(is_applied(Package(root), *item) for item in patches.items())
    make_plan(Package(root), {}).write()
    assert contents(root) == original
