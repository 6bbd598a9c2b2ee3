"""Imports run one way. docs/design.md draws it."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from graft.manifests import manifests

ROOT = Path(__file__).parent.parent
BASE = ("errors", "manifests", "paths", "settings")
FOR_EXPERIMENTS = (*BASE, "engine", "experiments")
# What else in graft each part may import.
PARTS = {
    "client": (*BASE, "control"),
    "control": BASE,
    "emulator": BASE,
    "engine": (*BASE, "control", "emulator", "experiments", "patcher"),
    "experimental": FOR_EXPERIMENTS,
    "experiments": (*BASE, "patcher"),
    "hooks": FOR_EXPERIMENTS,
    "launch": (*BASE, "emulator", "experiments", "patcher"),
    "learn": (*BASE, "client", "emulator"),
    "patcher": BASE,
    "patches": ("patcher",),
    "selftest": (*BASE, "emulator", "launch"),
    "topk": FOR_EXPERIMENTS,
    "cli": (*BASE, "client", "launch", "patcher"),
    "__main__": ("cli",),
    **dict.fromkeys(("", *BASE), BASE),
}
# Which of the tree's other folders each may import. Only step.py and the adapters join them.
STAGES = {
    "builders": {"candidates", "verify"},
    "candidates": set(),
    "grammar": set(),
    "layers": set(),
    "sizing": set(),
    "verify": set(),
}


def read_imports():
    for folder in ("graft", "experimental", "patches"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = ("graft",) * (folder != "graft") + path.relative_to(ROOT).with_suffix("").parts
            names = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    names |= {each.name for each in node.names}
                elif isinstance(node, ast.ImportFrom):
                    base = resolve_name(
                        "." * node.level + (node.module or ""), ".".join(parts[:-1])
                    )
                    names |= {f"{base}.{each.name}" for each in node.names}
            yield (
                ".".join(parts).removesuffix(".__init__"),
                names,
                "@triton.jit" in path.read_text(),
            )


MODULES = list(read_imports())
PAIRS = [(module, name) for module, names, _ in MODULES for name in names]


def word(name, index):
    return [*name.split("."), "", "", "", ""][index]


def test_each_part_of_graft_imports_only_those_below_it():
    ours = [(module, name) for module, name in PAIRS if word(name, 0) == "graft"]
    assert len(ours) > 300
    assert not [
        (module, name)
        for module, name in ours
        if word(name, 1) not in (word(module, 1), *PARTS[word(module, 1)])
    ]


def test_an_experiment_imports_only_the_interface_of_those_that_it_declares():
    across = [
        (word(module, 2), word(name, 2), word(name, 3))
        for module, name in PAIRS
        if word(module, 1) == word(name, 1) == "experimental" and word(module, 2) != word(name, 2)
    ]
    assert set(across) == {
        (user, needed, "interface") for user, each in manifests().items() for needed in each.needs
    }


def test_the_trees_stages_import_only_what_their_order_needs():
    found = {stage: set() for stage in STAGES}
    for module, name in PAIRS:
        if word(module, 2) == word(name, 2) == "tree" and word(module, 3) in STAGES:
            found[word(module, 3)] |= {word(name, 3)} & STAGES.keys() - {word(module, 3)}
    assert found == STAGES


def test_the_tree_has_one_door_to_vllm():
    own = [(module, name) for module, name in PAIRS if word(module, 2) == "tree"]
    assert {word(module, 3) for module, name in own if word(name, 0) == "vllm"} == {"adapters"}
    users = {word(module, 3) for module, name in own if word(name, 3) == "adapters"}
    assert users == {"", "adapters", "interface"}


def test_kernels_import_nothing_of_vllm():
    kernels = {module: names for module, names, has_kernel in MODULES if has_kernel}
    assert len(kernels) > 15
    assert not [each for each, names in kernels.items() if "vllm" in {word(n, 0) for n in names}]


@pytest.mark.parametrize("part", ["client", "control", "patcher"])
def test_it_needs_neither_torch_nor_vllm(part):
    heavy = ("torch", "triton", "vllm")
    assert not [pair for pair in PAIRS if word(pair[0], 1) == part and word(pair[1], 0) in heavy]
    modules = ", ".join(["graft.cli", *(m for m, *_ in MODULES if word(m, 1) == part)])
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
