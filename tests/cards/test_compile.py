"""Every kernel compiles for every kind of card, and fits in its shared memory."""

import ast
import json
import os
import subprocess
import sys

import pytest
import torch

from graft.topk import hopper
from tests.cards.compiler import SHARED_KIB
from tests.test_imports import ROOT

pytestmark = pytest.mark.emulated


def all_kernels():
    """A Triton function that is launched, and not called, has a name that ends in _kernel."""
    for path in (*ROOT.glob("graft/**/*.py"), *ROOT.glob("experimental/**/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("graft.")
        for node in ast.parse(path.read_text()).body:
            is_jit = "triton.jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", [])))
            if is_jit and node.name.endswith("_kernel"):
                yield f"graft.{module}.{node.name}"


@pytest.mark.parametrize(
    "capability",
    [each if each == 86 else pytest.param(each, marks=pytest.mark.thorough) for each in SHARED_KIB],
    ids="sm_{}".format,
)
def test_triton_kernels(capability):
    """A card takes over a minute, so `make test` takes the tightest, and `make test-cards` all."""
    variables = {
        k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "GRAFT_EMULATE")
    }
    command = [sys.executable, "-m", "tests.cards.compiler", str(capability)]
    printed = subprocess.check_output(command, env=variables, cwd=ROOT, text=True)
    launches = [
        (case, kernel, shared)
        for case, kernels in json.loads(printed.splitlines()[-1]).items()
        for kernel, shared in kernels
    ]
    assert {kernel for _, kernel, _ in launches} == set(all_kernels())
    assert max(shared for *_, shared in launches) > 32 << 10
    assert not [each for each in launches if each[2] > SHARED_KIB[capability] << 10]


@pytest.mark.parametrize("capability", [each for each in SHARED_KIB if each >= 90])
def test_the_top_k_for_cards_with_clusters(capability):
    assert hopper.build(torch.float32, torch.int32, 1024, divmod(capability, 10))[:4] == b"\x7fELF"
