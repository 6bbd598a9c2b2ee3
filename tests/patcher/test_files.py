"""Run `graft patch` among a user's own files, odd bytes, and folders that it may not write."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from graft.cli import main
from graft.patcher.package import Package
from graft.patcher.patch import unpatched
from graft.patcher.plan import is_applied
from tests.patcher.copies import FILES, PATCHES, RUNNER, contents, write_installers_record

SCHEDULER = PATCHES["stamp_step"].file
LAST = max(FILES)
NOBODY = 65534
both_ways = pytest.mark.parametrize("flags", [[], ["--revert"]], ids=["apply", "revert"])


@contextmanager
def without_privileges(folder):
    """root may write anywhere, so it hands the folder to another user and becomes that one."""
    if os.geteuid():
        yield
        return
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, NOBODY, -1)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_users_copy_is_left_alone(root, patch, is_installed):
    if is_installed:
        write_installers_record(root)
    original = contents(root)
    patch()
    sched = (root / SCHEDULER).parent
    shutil.copytree(sched, sched.with_name("sched_old"))
    shutil.copy(root / SCHEDULER, sched / "scheduler_backup.py")
    (sched / "half copy.py").write_text("    # graft:begin stamp_step\n")
    (sched / "notes.py").write_text("# graft: remember to patch\n")
    own = {path: text for path, text in contents(root).items() if path not in original}

    for flags in ([], ["--check"], ["--revert"], ["--revert"]):
        code, report = patch(*flags)
        assert (code, own.items() <= contents(root).items()) == (0, True)
        assert "left v1/core/sched/scheduler_backup.py alone" in report
    assert contents(root) == original | own


def test_the_installers_record_settles_whose_a_file_with_an_unknown_patch_is(root, patch):
    write_installers_record(root)
    original = contents(root)
    block = "# graft:begin {0}\n0\n# graft:end {0}\n"
    with (root / "logger.py").open("a") as file:
        file.write(block.format("attach"))
    (root / "mine.py").write_text(block.format("unknown"))
    assert patch("--revert")[0] == 0
    assert contents(root) == original | {root / "mine.py": block.format("unknown").encode()}


def test_what_only_looks_like_a_python_file_is_passed_over(root, patch):
    (root / "dangling.py").symlink_to("nowhere")
    (root / "loop.py").symlink_to("loop.py")
    (root / "folder.py").mkdir()
    os.mkfifo(root / "pipe.py")
    (root / "mine.py").write_bytes(b"# graft: caf\xe9\n\0")
    original = contents(root)
    assert patch()[1].count("patched ") == len(FILES)
    assert (patch("--revert")[0], contents(root)) == (0, original)


def test_a_dangling_link_in_place_of_a_file_to_patch_is_named(root, patch):
    (root / LAST).unlink()
    (root / LAST).symlink_to("nowhere")
    original = contents(root)
    code, report = patch()
    assert (code, contents(root)) == (1, original)
    assert f"{LAST}: 0 matches, the file is gone" in report


@pytest.mark.parametrize(
    "save",
    [
        lambda text: (
            b"# coding: latin-1\n" + text.replace(b"\n\n", b"\n# caf\xe9\n", 1) + b"'\xe9'\n"
        ),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
    ],
    ids=["Latin-1", "BOM", "CRLF"],
)
def test_a_file_keeps_the_form_that_an_editor_saved_it_in(root, patch, save):
    path = root / PATCHES["stats_field"].file
    stock = path.read_bytes()
    patch()
    patched = path.read_bytes()
    path.write_bytes(save(patched))
    assert is_applied(Package(root), "stats_field", PATCHES["stats_field"])
    assert (patch("--revert")[0], path.read_bytes()) == (0, save(stock))
    assert (patch("--diff")[0], patch()[0], path.read_bytes()) == (0, 0, save(patched))


@pytest.mark.parametrize("damage", [b"name = 'caf\xe9'\n", b"\0"])
def test_a_file_that_python_cannot_read_is_refused_and_can_still_be_reverted(root, patch, damage):
    patch()
    path = root / RUNNER
    stock = unpatched(path.read_text()).encode()
    path.write_bytes(path.read_bytes() + damage)
    code, report = patch()
    assert (code, f"{RUNNER}: the result does not compile" in report) == (1, True)
    assert (patch("--revert")[0], path.read_bytes()) == (0, stock + damage)


def test_an_odd_byte_in_a_dropped_edit_is_shown(root, patch):
    patch()
    path = root / RUNNER
    path.write_bytes(path.read_bytes().replace(b"hooks.attach(self)", b"hooks.caf\xe9"))
    assert "hooks.caf\\xe9" in patch("--diff")[1]
    assert "hooks.caf\\xe9" in patch("--revert")[1]


@both_ways
@pytest.mark.parametrize(
    "locked, mode, verb",
    [(".", 0o555, "replaced"), ("__pycache__", 0o555, "replaced"), (Path(LAST).name, 0, "read")],
    ids=["folder", "bytecode", "file"],
)
def test_a_partly_locked_vllm_is_left_as_it_is(
    root, patch, monkeypatch, capsys, flags, locked, mode, verb
):
    if flags:
        patch()
    folder = (root / LAST).parent
    (folder / "__pycache__").mkdir()
    (folder / f"__pycache__/{Path(LAST).stem}.cpython-311.pyc").touch()
    before = contents(root)
    monkeypatch.chdir(root)
    (folder / locked).chmod(mode)
    with without_privileges(root):
        code = main(["patch", "--root", ".", *flags])
    (folder / locked).chmod(0o755)
    assert (code, contents(root)) == (1, before)
    report = capsys.readouterr().err
    assert "was left as it is" in report and f"cannot be {verb}" in report
    assert "Permission denied" in report


@both_ways
@pytest.mark.parametrize("error", [OSError(errno.EBUSY, "Mounted over"), KeyboardInterrupt()])
def test_a_run_that_stops_at_the_last_file_is_undone(root, patch, monkeypatch, flags, error):
    if flags:
        patch()
    (root / RUNNER).rename(root.parent / "elsewhere")
    (root / RUNNER).symlink_to(root.parent / "elsewhere")
    before, replace = contents(root), Path.replace

    def fail_at_last(source, target):
        if target == root / LAST:
            assert (root / RUNNER).read_bytes() != before[root / RUNNER]
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_at_last)
    code, report = patch(*flags)
    assert (code != 0, contents(root), (root / RUNNER).is_symlink()) == (True, before, True)
    assert (f"left as it is, because {LAST} cannot be" in report) == isinstance(error, OSError)


def test_a_run_that_cannot_be_undone_says_so_and_the_next_completes_it(root, patch, monkeypatch):
    steps = [Path.replace]

    def fail_after_one(*paths):
        if not steps:
            raise OSError(errno.EROFS, "Read-only file system")
        steps.pop()(*paths)

    with monkeypatch.context() as failing:
        failing.setattr(Path, "replace", fail_after_one)
        code, report = patch()
    assert (code, "is only partly changed" in report) == (1, True)
    assert patch()[1].count("patched ") == len(FILES) - 1
