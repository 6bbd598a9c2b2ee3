"""What a program or an experiment may have been written against stays there."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

import pytest

from graft import experiments, hooks
from graft.engine.state import LayerState, SamplerState, SchedulerState
from graft.experiments import REPORT_PATCHES, Experiment, StepHooks
from tests.engines import engine, greedy, random_prompts

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parent.parent
DOCUMENTED = re.findall(
    r"^\| `(graft[\w.]+)(?:\((.*?)\))?`", (ROOT / "docs/reference/python.md").read_text(), re.M
)


def assert_takes(function, parameters):
    """In the same order, and needs no others."""
    now = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    named = [each for each in now if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert [each.name for each in named if each.name in parameters] == parameters, function
    assert all(p.default is not p.empty for p in named if p.name not in parameters), function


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


class Watching(Experiment, StepHooks):
    """Written as the docs say."""

    switch = "stable_topk"
    patches = ("attach", "attend", "before_verify", *REPORT_PATCHES)
    seen: ClassVar[set] = set()

    def join_scheduler(self, scheduler, settings):
        SchedulerState.of(scheduler).observers.append(
            lambda step, reports: self.seen.update(reports)
        )

    def attach(self, runner, settings):
        SamplerState.of(runner.sampler).before_verify = lambda *inputs: self.seen.add("verify")
        for layer in runner.compilation_config.static_forward_context.values():
            LayerState.of(layer).attend = lambda *inputs: self.seen.add("attend")
        return self

    def report(self):
        return {"report": 1}


def test_an_experiment_as_in_the_docs_runs(models, monkeypatch):
    monkeypatch.setattr(experiments, "available", lambda: (Watching(),))
    monkeypatch.setattr(hooks, "_counters", dict)  # which would remember this list
    with engine(models.dense, models.dflash, settings={"stable_topk": 1}) as started:
        started.generate(random_prompts(3), greedy(3))
    assert Watching.seen == {"attend", "report", "verify"}
