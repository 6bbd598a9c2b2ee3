"""Check what the scan finds in each form of code, on a small vLLM of our own."""

import textwrap

import pytest

from graft.errors import GraftError
from graft.patcher import Patch
from graft.patcher.accept import rewrite
from graft.patcher.package import Package
from graft.patcher.record import read_record
from graft.patcher.usage import scan
from tests.patcher.copies import edit, write_files

VLLM = {
    "__init__.py": "if TYPE_CHECKING:\n    from .core import Runner\n",
    "envs.py": "VLLM_FAST: bool\nVLLM_SLOW: bool\n",
    "all/__init__.py": "from vllm.core import *\n",
    "core.py": """
@dataclass
class Options:
    depth: int
    width: int = 1
class Sampler:
    def __init__(self, options: "Options | None"):
        self.options = options
        set_up(self)
    def verify(self): ...
class Greedy(Sampler):
    is_greedy = True
class Runner:
    def __init__(self):
        self.sampler = Sampler(None)
        self.spares: dict[str, list[Sampler]] = {}
    @property
    def best(self) -> Options: ...
    def step(self, batch):
        rows = len(batch)
        return rows
def set_up(sampler):
    sampler.register_buffer("scale", 1)
def launch(): ...
""",
}
RUNNER = "from vllm import Runner\ndef f(runner: Runner):\n    "
CORE = "from vllm import core\n"
# A ! marks a name whose body is recorded too.
CASES = {
    "from vllm import Runner": "Runner",
    "from vllm.all import launch": "* launch",
    "import vllm.envs\nvllm.envs.VLLM_FAST": "VLLM_FAST",
    "os.environ['VLLM_FAST'] = '0'\ndict(VLLM_SLOW='1')": "VLLM_FAST VLLM_SLOW",
    "PATH, LOGGER = 'vllm.core.Greedy', 'vllm.graft.tree'": "Greedy",
    "# Mirrors vllm.core.Greedy.verify.": "Sampler.verify!",
    '"""Mirrors\n`vllm.core.launch`"""': "launch!",
    CORE + "core.launch = print": "launch!",
    CORE + "def launch(): ...\nfor f in [launch]: setattr(core, f.__name__, f)": "launch!",
    CORE + "core.Options(1, width=2)": "Options Options.__init__ Options.width",
    CORE + "class A(core.Greedy):\n    def verify(self): ...": "Greedy Sampler Sampler.verify!",
    RUNNER + "copy.copy(runner.best)": "Runner Runner.best Options.__init__",
    RUNNER + "runner.best._replace(depth=2)": "Runner Runner.best Options.depth Options.__init__",
    CORE + "class Mixin:\n    def f(self): super().verify(self.scale)\n"
    "class A(Mixin, core.Sampler): ...": "Sampler Sampler.scale Sampler.verify",
    RUNNER + "runner.best.depth": "Runner Runner.best Options.depth",
    "import copy\n"
    + RUNNER
    + "own = copy.copy(runner.sampler)\n    getattr(own.options, 'width', 0)": (
        "Runner Runner.sampler Sampler.options Options.width"
    ),
    RUNNER + "[each.scale for _, some in runner.spares.items() for each in some]": (
        "Runner Runner.spares Sampler.scale"
    ),
    RUNNER + "for key in ('depth', 'width'): hasattr(runner.best, key)": (
        "Runner Runner.best Options.depth Options.width"
    ),
    RUNNER + "dataclasses.replace(runner.best, depth=2)": (
        "Runner Runner.best Options.depth Options.__init__"
    ),
    RUNNER + "runner.sampler.is_greedy  # Uses vllm.core.Greedy": (
        "Runner Runner.sampler Greedy Greedy.is_greedy Sampler"
    ),
    "def f(anything): anything.options.depth  # Uses vllm.core.Sampler": (
        "Sampler Sampler.options Options.depth"
    ),
    RUNNER + "runner.best.width, unknown.depth": "Runner Runner.best Options.width Options.depth",
    "from vllm import Runner\nimport torch\ntorch.zeros(1).step": "Runner",
}


@pytest.fixture
def scan_of(tmp_path):
    package = Package(write_files(tmp_path / "vllm", VLLM))

    def run(source, **patches):
        write_files(tmp_path, {"experimental/any/part.py": textwrap.dedent(source)})
        return scan(tmp_path, package, patches)

    return run


def names_in(found):
    uses = (each for used in found.record().values() for each in used.names.items())
    return {path + "!" * bool(use.body) for path, use in uses} - {"<module>"}


@pytest.mark.parametrize("source", CASES, ids=CASES.values())
def test_each_form_of_use_is_found(scan_of, source):
    found = scan_of(source)
    assert (names_in(found), found.missing()) == (set(CASES[source].split()), [])


def test_a_patch_uses_the_locals_of_its_function(scan_of):
    insert = "rows = graft_hooks.count(self.sampler, batch)"
    patch = Patch(file="core.py", anchor="        return rows\n", where="after", insert=insert)
    found = scan_of("", count=patch)
    assert names_in(found) == {"Runner.sampler", "Runner.step.batch", "Runner.step.rows"}
    assert found.record()["core.py"].names["Runner.step.rows"].users == ["patches/count.py"]


def test_an_attribute_that_no_known_class_has_is_listed(scan_of):
    found = scan_of(RUNNER + "runner.sampler.verify, runner.typo, unknown.other")
    assert found.users["experimental/any/part.py"].untyped == {"typo", "other"}


@pytest.mark.parametrize(
    "source", ["from vllm.core import gone", "# Mirrors vllm.core.gone", "'vllm.core.gone'"]
)
def test_a_name_that_vllm_lacks_is_refused(scan_of, tmp_path, source):
    with pytest.raises(GraftError, match=r"any/part\.py uses vllm\.core\.gone, which cannot be"):
        rewrite(tmp_path / "record.json", scan_of(source), accept=True)
    assert not (tmp_path / "record.json").exists()


def test_a_module_of_ours_that_has_no_file_is_refused(scan_of):
    (problem,) = scan_of("from graft.moved_away import Base").missing()
    assert "any/part.py uses graft.moved_away, which cannot be found" in problem


def test_a_changed_body_must_be_accepted(scan_of, tmp_path):
    record, source = tmp_path / "record.json", "# Mirrors vllm.core.launch"
    before = rewrite(record, scan_of(source), accept=False)
    edit(tmp_path / "vllm/core.py", "def launch(): ...", "def launch(): return 1")
    with pytest.raises(GraftError, match=r"(?s)launch has another body.*--accept"):
        rewrite(record, scan_of(source), accept=False)
    assert read_record(record) == before
    assert rewrite(record, scan_of(source), accept=True) == read_record(record) != before


def test_an_override_of_a_method_that_is_gone_cannot_be_accepted(scan_of, tmp_path):
    record = tmp_path / "record.json"
    source = CORE + "class A(core.Sampler):\n    def verify(self): ..."
    rewrite(record, scan_of(source), accept=False)
    edit(tmp_path / "vllm/core.py", "def verify", "def check")
    with pytest.raises(GraftError, match=r"(?s)Sampler\.verify is gone.*Mend experimental/any"):
        rewrite(record, scan_of(source), accept=True)
    mended = rewrite(record, scan_of(source.replace("verify", "check")), accept=True)
    assert mended["core.py"].names["Sampler.check"].body


def test_a_typed_attribute_is_followed_through_any_layout_of_our_files(scan_of, tmp_path):
    adapter = """
from vllm import Runner
class Adapter:
    def __init__(self, runner: Runner):
        self.runner = runner
"""
    files = {"__init__.py": "from .runner import Adapter", "runner.py": adapter}
    write_files(tmp_path / "experimental/any/new/adapters", files)
    found = scan_of("from .new.adapters import Adapter\ndef f(a: Adapter): a.runner.best.depth")
    assert (names_in(found), found.missing()) == ({"Runner", "Runner.best", "Options.depth"}, [])
    assert found.record()["core.py"].names["Options.depth"].users == ["experimental/any/part.py"]
