"""The report is Markdown, to be pasted into a bug report."""

import platform
import textwrap
from importlib.metadata import version

from tabulate import tabulate

from graft.launch import gpus
from graft.selftest.parts import Outcome

_PACKAGES = {"graft": "vllm-graft", "vLLM": "vllm", "torch": "torch", "Triton": "triton"}


def has_passed(outcomes: list[Outcome]) -> bool:
    return bool(outcomes) and not any(each.faults for each in outcomes)


def describe(outcomes: list[Outcome], left_out: dict[str, str], has_gpu: bool) -> str:
    verdict = "passed" if has_passed(outcomes) else "FAILED" if outcomes else "nothing ran"
    versions = ", ".join(f"{name} {version(package)}" for name, package in _PACKAGES.items())
    rows = [(each.name, each.passed, len(each.faults), round(each.seconds)) for each in outcomes]
    paragraphs = [
        f"# graft selftest: {verdict}",
        f"{_hardware(has_gpu)}\n{versions}, Python {platform.python_version()}, "
        f"{platform.machine()}.",
        tabulate(rows, ("Part", "Passed", "Failed", "Seconds"), "github") if rows else "",
        "\n".join(f"- {name} did not run. {why}" for name, why in left_out.items()),
    ]
    for each in outcomes:
        if each.faults:
            paragraphs.append(f"## What failed in {each.name}")
            paragraphs += [textwrap.indent(fault, "    ") for fault in each.faults]
        paragraphs.append(each.figures.strip())
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _hardware(has_gpu: bool) -> str:
    if not has_gpu:
        return "No GPU was found, so this is the emulator, which says nothing of any card."
    gpu = gpus.installed()
    return f"{gpu.name}, sm_{gpu.capability}, {gpu.gib} GiB." if gpu else "An unknown GPU."
