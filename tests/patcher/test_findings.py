"""Mutate a small vLLM of our own, and check each kind of finding, its diff and its acceptance."""

import json
import shutil

import pytest

from graft.patcher import Patch, ownership
from graft.patcher import scan as command
from graft.patcher.drift import find_drift
from graft.patcher.findings import Change, compare_signatures
from graft.patcher.package import Package
from graft.patcher.record import read_record
from graft.patcher.review import review
from tests.patcher.copies import edit, write_files

CORE = '''\
LIMIT = 8
class Base:
    pass
class Batch(Base):
    rows: int
    starts: list = None
class Config:
    mode: str = None
    """Words."""
    size: int = Field(default=LIMIT, gt=0)
    names: list = field(default_factory=list)
    unread: int = 0
class Manager:
    def __init__(self):
        self.state = 0
    def count(self):
        return self.state
class Sampler:
    def __init__(self):
        self.seed = 0
    def wrapped(self):
        return "wrapped"
    def guarded(self):
        return "guarded"
    def bypassed(self):
        return "bypassed"
    def mirrored(self):
        return "mirrored"
class Copier:
    def copy(self): ...
def forward(states, is_real):
    gate = states[0]
    far = 1
    if is_real:
        beyond = 2
        one = 1
        two = 2
        three = 3
        split(states)
        four = 4
        five = 5
        six = 6
        after = 7
'''
OURS = """\
# Mirrors vllm.core.Sampler.mirrored
import copy
from vllm import core
def rest(batch: core.Batch):
    return core.Batch(rows=batch.rows - 1)
def read(config: core.Config):
    return copy.copy(config), config.mode, config.size, config.names
class Ragged(core.Manager):
    def __init__(self): ...
class Trees(core.Sampler):
    def __init__(self):
        super().__init__()
    def wrapped(self):
        with quiet():
            return super().wrapped() * 2
    def guarded(self):
        if self.seed:
            super().guarded()
    def bypassed(self):
        if self.seed:
            return super().bypassed()
        return "ours"
    def mirrored(self):
        return super().mirrored()
class OurCopier: ...
core.Copier = OurCopier
"""
PATCH = Patch(file="core.py", anchor="        split(states)\n", where="before", insert="f(gate)")
METHOD = "    def new(self): ...\n"
AROUND = [("patches.hook", Change.SURROUNDINGS, ())]
MUTATIONS = {
    ("    rows: int\n", "    rows: int\n    marks: dict = None\n"): [
        ("Batch", Change.REBUILT_FIELDS, ("added: marks=...",))
    ],
    ("    starts: list = None\n", ""): [("Batch", Change.REBUILT_FIELDS, ("removed: starts=...",))],
    ("    pass\n", "    first: int\n"): [("Base", Change.REBUILT_FIELDS, ("added: first",))],
    ("    rows: int\n", "    rows: int\n    KIND: ClassVar[int] = 0\n"): [],
    ("unread", "other"): [("Config", Change.FIELDS, ("added: other=...", "removed: unread=..."))],
    ("str = None", "str = Unset()"): [
        ("Config.mode", Change.DEFAULT, ("was: None", "now: Unset()"))
    ],
    ("LIMIT = 8", "LIMIT = 9"): [("Config.size", Change.DEFAULT, ("was: 8", "now: 9"))],
    ("=list)", "=set)"): [("Config.names", Change.DEFAULT, ("was: list()", "now: set()"))],
    ("Field(default=LIMIT, gt=0)", "8"): [],
    ("unread: int = 0", "unread: int = 1"): [],
    ("    def count", METHOD + "    def count"): [
        ("Manager", Change.STAND_IN_METHODS, ("added: new",))
    ],
    ("    def copy", METHOD + "    def copy"): [
        ("Copier", Change.STAND_IN_METHODS, ("added: new",)),
        ("Copier", Change.BODY, ()),
    ],
    ("    def wrapped", METHOD + "    def wrapped"): [("Sampler", Change.METHODS, ("added: new",))],
    ("    pass\n", METHOD): [],
    ('"wrapped"', "0"): [],
    ('"guarded"', "0"): [],
    ("self.seed = 0", "self.seed = 1"): [],
    ('"bypassed"', "0"): [("Sampler.bypassed", Change.BODY, ())],
    ('"mirrored"', "0"): [("Sampler.mirrored", Change.BODY, ())],
    ("self.state = 0", "self.state = 1"): [("Manager.__init__", Change.BODY, ())],
    ("wrapped(self)", "wrapped(self, a)"): [
        ("Sampler.wrapped", Change.SIGNATURE, ("was: function(self)", "now: function(self, a)"))
    ],
    ("three = 3\n", "three = 3\n        states = states[1:]\n"): AROUND,
    ("one = 1", "one = 0"): AROUND,
    ("six = 6", "six = 0"): AROUND,
    ("if is_real", "if not is_real"): AROUND,
    ("states[0]", "states[1]"): AROUND,
    ("        six = 6\n        after", "    six = 6\n    after"): AROUND,
    ("three = 3", "three = (\n3)  # a note\n\n        'Words.'"): [],
    ("far = 1", "far = 0"): [],
    ("beyond = 2", "beyond = 0"): [],
    ("after = 7", "after = 0"): [],
    ("split(states)", "cut(states)"): [("patches.hook", Change.ANCHOR, ())],
}


class Move:
    """This holds a recorded vLLM, and a copy of it to change."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.patches = folder, capsys, {"hook": PATCH}
        texts = {"__init__.py": "", "_version.py": "__version__ = '1'", "core.py": CORE}
        self.old = write_files(folder / "old/vllm", texts)
        self.new = shutil.copytree(self.old, folder / "new/vllm")
        write_files(folder, {"graft/part.py": OURS, "history.json": "{}"})

    def scan(self, *flags):
        code = command.main(["--root", str(self.new), *flags])
        return code, "".join(self.capsys.readouterr())

    def findings(self):
        found = find_drift(Package(self.new), read_record(self.folder / "record.json"))
        return [(each.name.removeprefix("vllm.core."), each.change, each.details) for each in found]

    def review(self):
        review(Package(self.old), Package(self.new), read_record(self.folder / "record.json"))
        return self.capsys.readouterr().out


@pytest.fixture
def move(tmp_path, monkeypatch, capsys):
    move = Move(tmp_path, capsys)
    monkeypatch.setattr(command, "REPOSITORY", tmp_path)
    monkeypatch.setattr(command, "RECORD", tmp_path / "record.json")
    monkeypatch.setattr(command, "shipped_patches", lambda: move.patches)
    monkeypatch.setattr(ownership, "HISTORY", tmp_path / "history.json")
    assert move.scan()[0] == 0
    return move


@pytest.mark.parametrize("old, new", MUTATIONS)
def test_each_change_is_reported_for_what_it_is_and_with_a_diff(move, old, new):
    edit(move.new / "core.py", old, new)
    assert move.findings() == MUTATIONS[old, new]
    findings = move.review().split("\n\n")[1:-1]
    assert ["\n@@ vllm/core.py:" in each for each in findings] == [True] * len(MUTATIONS[old, new])


def change_four(move):
    edit(move.new / "core.py", '"mirrored"', "0")
    edit(move.new / "core.py", '"bypassed"', "0")
    edit(move.new / "core.py", "three = 3\n", "three = 3\n        states = 0\n")
    edit(move.new / "core.py", "    rows: int\n", "    rows: int\n    marks: int\n")


def test_the_review_has_each_diff_in_the_order_of_danger_and_then_the_count(move):
    change_four(move)
    _, fields, anchor, _, body, count = move.review().split("\n\n")
    assert fields.startswith("1. vllm.core.Batch ") and "\n+    6     marks: int\n" in fields
    assert anchor.splitlines() == [
        "2. patches.hook has other code around its anchor.",
        "  at: vllm/core.py:41",
        "  used by: patches/hook.py",
        "@@ vllm/core.py:40",
        "    38         two = 2",
        "    39         three = 3",
        "+   40         states = 0",
        "    41         split(states)",
        "    42         four = 4",
    ]
    assert body.endswith('\n-   28         return "mirrored"\n+   29         return 0')
    assert count.endswith(f"   2  {Change.BODY.value}\nFindings: 4\n")


def test_findings_are_accepted_one_at_a_time(move):
    change_four(move)
    left = [name for name, *_ in move.findings()]
    for name in ("hook", "vllm.core.Sampler.mirrored", "Batch", "bypassed"):
        assert move.scan()[0] == 1
        assert move.scan("--accept", name)[0] == 0
        left.remove(next(each for each in left if f"vllm.core.{each}".endswith(name)))
        assert [each for each, *_ in move.findings()] == left
    one_by_one = (move.folder / "record.json").read_text()
    (move.folder / "record.json").unlink()
    assert (move.scan()[0], (move.folder / "record.json").read_text()) == (0, one_by_one)


def test_a_half_accepted_record_does_not_pass_the_old_vllm(move):
    change_four(move)
    move.scan("--accept", "Batch", "hook")
    move.new = move.old
    assert [name for name, *_ in move.findings()] == ["Batch", "patches.hook"]


def test_a_name_that_fits_no_finding_or_several_accepts_nothing(move):
    change_four(move)
    edit(move.new / "core.py", "def __init__(self)", "def __init__(self, more)")
    before = move.findings()
    assert "No finding is named atch" in move.scan("--accept", "hook", "atch")[1]
    code, report = move.scan("--accept", "__init__")
    assert (code, "could be any of these" in report, move.findings()) == (1, True, before)


def test_a_finding_that_needs_work_blocks_only_its_own_acceptance(move):
    change_four(move)
    edit(move.new / "core.py", "def wrapped", "def renamed")
    edit(move.new / "core.py", "split(states)", "cut(states)")
    assert move.scan("--accept", "Batch")[0] == 0
    assert "Mend graft/part.py" in move.scan("--accept", "wrapped")[1]
    assert "Mend or delete patches/hook.py" in move.scan("--accept", "hook")[1]
    edit(move.folder / "graft/part.py", "wrapped", "renamed")
    move.patches = {}
    assert move.scan("--accept", "wrapped", "hook")[0] == 0
    assert {name for name, *_ in move.findings()} == {
        "Sampler",
        "Sampler.bypassed",
        "Sampler.mirrored",
    }
    assert json.loads((move.folder / "history.json").read_text()) == {"hook": ["core.py"]}


def test_a_long_signature_shows_only_what_differs():
    old = [f"parameter_{number}" for number in range(30)]
    new = [*old[1:10], "new=None", *old[11:], old[0]]
    shown = compare_signatures(*(f"function({', '.join(each)})" for each in (old, new)))
    assert shown == ("added: new=None", "removed: parameter_10", "moved: parameter_0")
