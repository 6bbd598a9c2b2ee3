"""What a program or an experiment may have been written against stays there."""

import importlib
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

import pytest

from graft import experiments, hooks
from graft.experiments import REPORT_PATCHES, Experiment, StepHooks
from tests.engines import engine, greedy, random_prompts

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parent.parent
# A line is a module, then its names, each with its parameters.
RELEASED = [line.split() for line in (ROOT / "tests/first_release.txt").read_text().splitlines()]
DOCUMENTED = re.findall(
    r"^\| `(graft[\w.]+)(?:\((.*?)\))?`", (ROOT / "docs/python.md").read_text(), re.M
)


def assert_takes(function, parameters):
    """In the same order, and needs no others."""
    function = getattr(function, "fn", function)  # of a Triton kernel
    now = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    named = [each for each in now if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert [each.name for each in named if each.name in parameters] == parameters, function
    assert all(p.default is not p.empty for p in named if p.name not in parameters), function


def test_every_name_of_the_first_release_is_still_there():
    assert len(RELEASED) > 150
    for module, *names in RELEASED:
        if module == "scripts.tree_kernels":  # imports FlashAttention, which needs a GPU
            continue
        imported = importlib.import_module(module)
        for name, call, parameters in (each.partition("(") for each in names):
            found = attrgetter(name)(imported)
            if call:
                assert_takes(found, re.findall(r"\w+", parameters))


def test_an_earlier_name_is_the_same_module():
    from graft import api
    from graft.client import api as moved

    assert api is moved


@pytest.mark.parametrize(("name", "parameters"), DOCUMENTED)
def test_each_documented_name_is_as_the_page_says(name, parameters):
    found = resolve_name(name)
    assert found is not None
    if parameters:
        assert_takes(found, re.findall(r"\w+", parameters))


def test_a_new_experiment_needs_only_its_folder(tmp_path):
    (folder := tmp_path / "oak").mkdir()
    (folder / "manifest.yaml").write_bytes(
        b"\xef\xbb\xbfoverlay: compose/oak.yaml\r\nneeds: [tree]\r\n"
        b"settings:\r\n  acorns: {whole: [1, 9], help: how many}\r\n"
    )
    code = f"""
import sys, graft.experimental
graft.experimental.__path__.append({str(tmp_path)!r})
from graft import experiments, settings
print(settings.Settings.read({{"acorns": "3"}}, {{}}).given())
print([each.switch for each in experiments.available()])
from graft.cli import main
main(["serve", "m", "--acorns", sys.argv[1]])
"""

    def run(value):
        return subprocess.run([sys.executable, "-c", code, value], capture_output=True, text=True)

    assert "Add `-f compose/oak.yaml`" in run("3").stderr
    (folder / "__init__.py").write_text(
        "from graft.experiments import Experiment\n"
        "class Oak(Experiment): switch, patches = 'acorns', ()\n"
        "EXPERIMENT = Oak()\n"
    )
    result = run("10")
    assert "--acorns must be a whole number from 1 to 9" in result.stderr
    assert re.fullmatch(r"\{'acorns': 3\}\n.*'acorns', .*'tree'\]\n", result.stdout)


class Early(Experiment, StepHooks):
    """Written as the first release's docs say, with state in `graft_*` attributes."""

    switch = "stable_topk"
    patches = ("attach", "attend", "before_verify", *REPORT_PATCHES)
    seen: ClassVar[set] = set()

    def join_scheduler(self, scheduler, settings):
        scheduler.graft_observers.append(lambda step, reports: self.seen.update(reports))

    def attach(self, runner, settings):
        runner.sampler.graft_before_verify = lambda logits, drafts: self.seen.add("verify")
        for layer in runner.compilation_config.static_forward_context.values():
            layer.graft_attend = lambda *inputs: self.seen.add("attend")
        return self

    def report(self):
        return {"report": 1}


def test_an_experiment_from_the_first_releases_docs_still_runs(models, monkeypatch):
    monkeypatch.setattr(experiments, "available", lambda: (Early(),))
    monkeypatch.setattr(hooks, "_counters", dict)  # which would remember this list
    with engine(models.dense, models.dflash, settings={"stable_topk": 1}) as started:
        started.generate(random_prompts(3), greedy(3))
    assert Early.seen == {"attend", "report", "verify"}
