"""A part is some of graft's own tests. It has its own process, which a CUDA error may end."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from graft.errors import GraftError

ROOT = Path(__file__).parents[2]
_LONGEST = 900  # seconds
_LINES = 12  # of each fault


class Part(NamedTuple):
    name: str
    tests: list[str]  # as pytest names them
    needs: str | None = "tree"  # an experiment


class Outcome(NamedTuple):
    name: str
    seconds: float
    passed: int
    faults: list[str]
    figures: str = ""


def listed() -> dict[str, Part]:
    parts = yaml.safe_load(Path(__file__).with_name("parts.yaml").read_bytes())
    return {name: Part(name, **fields) for name, fields in parts.items()}


def chosen(asked: list[str], known: list[str]) -> list[str]:
    asked = [name.lower() for name in asked]
    if unknown := [name for name in asked if name not in known]:
        raise GraftError(f"There is no part {unknown[0][:40]!r}. Give any of {', '.join(known)}.")
    return [name for name in known if name in asked or not asked]


def test(part: Part, folder: Path, has_gpu: bool) -> Outcome:
    results, own = folder / f"{part.name}.xml", folder / part.name
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={own}", f"--junitxml={results}"]
    seconds, failure, _ = _run("pytest", *options, *["--gpu"] * has_gpu, *part.tests)
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    faults = [
        f"{case.get('name')}: {_first_lines(each.get('message', ''))}"
        for case in cases
        for each in (*case.iter("failure"), *case.iter("error"))
    ]
    if failure and not faults:  # the process ended before it could say what failed
        faults.append(failure)
    return Outcome(part.name, seconds, sum(not len(case) for case in cases), faults)


def time_kernels(name: str, folder: Path) -> Outcome:
    cases = ["--cases", "attention", "topk"]
    seconds, failure, printed = _run("scripts.bench", "kernel", *cases, "--out", str(folder))
    tables = printed.partition("Saved as ")[0]
    return Outcome(name, seconds, int(not failure), [failure] if failure else [], tables)


def _run(module: str, *arguments: str) -> tuple[float, str | None, str]:
    """The results are the seconds, how the process failed if it did, and what it printed."""
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTEST_ADDOPTS": ""}
    command, start = [sys.executable, "-m", module, *arguments], time.monotonic()
    try:
        ended = subprocess.run(
            command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=_LONGEST
        )
    except subprocess.TimeoutExpired:
        return _LONGEST, f"It was stopped after {_LONGEST} s.", ""
    last = "\n".join((ended.stdout + ended.stderr).strip().splitlines()[-_LINES:])
    failure = f"It ended with status {ended.returncode}.\n{last}" if ended.returncode else None
    return time.monotonic() - start, failure, ended.stdout


def _first_lines(text: str) -> str:
    return "\n".join(line[:200] for line in text.splitlines()[:_LINES])
