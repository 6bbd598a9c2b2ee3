"""Run `graft patch` on copies of the real vLLM's files."""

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
from graft.patcher.patch import MARKER
from graft.patcher.plan import PINNED_VERSION, is_applied, make_plan
from tests.patcher.copies import FILES, PATCHES, RUNNER, contents, edit


def test_a_second_run_changes_nothing(root, patch):
    assert patch()[1].count("patched ") == len(FILES)
    assert all(is_applied(Package(root), *item) for item in PATCHES.items())
    inodes = {path: path.stat().st_ino for path in contents(root)}
    assert patch() == (0, f"Files changed in {root}: 0\n")
    assert {path: path.stat().st_ino for path in contents(root)} == inodes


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
    (root / PATCHES["open_request"].file).unlink()
    edit(root / "_version.py", PINNED_VERSION, "0.1.0")
    drifted = contents(root)

    code, report = patch(*flags)

    assert (code, contents(root)) == (1, drifted)
    assert f"vLLM is version 0.1.0, and the patches are for {PINNED_VERSION}" in report
    assert f"after_sample: {RUNNER}: 0 matches" in report
    assert "|             states, input_batch, grammar\n" in report
    assert f"attach: {RUNNER}: 2 matches" in report
    assert f"open_request: {PATCHES['open_request'].file}: 0 matches, the file is gone" in report
    assert "before_forward" not in report


def test_a_build_tag_is_the_same_version(root, patch):
    edit(root / "_version.py", PINNED_VERSION, f"{PINNED_VERSION}+cu129")
    assert patch()[0] == 0


def test_a_result_that_does_not_compile_is_a_problem(root):
    broken = dataclasses.replace(PATCHES["attach"], insert="graft_hooks.attach(")
    (problem,) = make_plan(Package(root), {"attach": broken}).problems
    assert problem.startswith(f"attach: {RUNNER}: the result does not compile")


def test_a_hard_linked_file_is_replaced_and_its_bytecode_dropped(root, patch, tmp_path):
    os.link(root / RUNNER, tmp_path / "in-the-installers-cache")
    bytecode = (root / RUNNER).parent / "__pycache__/model_runner.cpython-312.pyc"
    bytecode.parent.mkdir()
    bytecode.touch()
    patch()
    assert MARKER not in (tmp_path / "in-the-installers-cache").read_text()
    assert not bytecode.exists()


def test_a_wrong_root_is_named(tmp_path, capsys):
    assert main(["patch", "--root", str(tmp_path)]) == 1
    assert f"{tmp_path} is not vLLM's package folder" in capsys.readouterr().err


def test_vllm_is_found_without_being_imported(root):
    with (root / "__init__.py").open("a") as file:
        file.write("raise SystemExit('imported')")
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
