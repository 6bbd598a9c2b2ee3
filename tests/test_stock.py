"""The patched vLLM beside an unpatched one."""

import json
import os
import re
import subprocess
import sys

import pytest

from scripts.lib.stock import stock_environment

pytestmark = pytest.mark.emulated

GENERATE = """
import sys, vllm
from graft.launch.drafter import speculative_config

def generate(model, drafter):
    llm = vllm.LLM(model, speculative_config=speculative_config(model, drafter, None))
    params = [vllm.SamplingParams(temperature=t, seed=1, max_tokens=10, logprobs=2) for t in (0, 1)]
    outputs = [each.outputs[0] for each in llm.generate(["abc", "gfe"], params)]
    llm.llm_engine.engine_core.shutdown()
    results = [[list(each.token_ids), each.cumulative_logprob] for each in outputs]
    return {"hooked": "graft.hooks" in sys.modules, "results": results}
"""
ON_STOCK = """
import json, os

try:
    generate(*sys.argv[1:])
    refusal = None
except ValueError as error:
    refusal = str(error)
del os.environ["GRAFT_TREE"]
print("RESULT", json.dumps(generate(*sys.argv[1:]) | {"refusal": refusal}))
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return stock_environment(tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def unpatched(models, stock):
    """What it says to a tree, and then generates without one."""
    command = [sys.executable, "-c", GENERATE + ON_STOCK, models.dense, models.dflash]
    printed = subprocess.check_output(command, env=os.environ | stock | {"GRAFT_TREE": "star"})
    return json.loads(printed.decode().split("RESULT")[1].splitlines()[0])


def test_with_nothing_on_the_output_equals_stock(models, unpatched):
    exec(GENERATE, names := {})
    patched = names["generate"](models.dense, models.dflash)
    assert (patched["hooked"], unpatched["hooked"]) == (True, False)
    assert patched["results"] == unpatched["results"]


def test_an_unpatched_vllm_refuses_to_start_with_a_tree(unpatched):
    assert re.search("--tree needs patches.*Run `graft patch`", unpatched["refusal"])


def test_graft_serve_refuses_an_unpatched_vllm(stock):
    command = [sys.executable, "-m", "graft", "serve", "model", "--tree", "star"]
    refused = subprocess.run(command, env=os.environ | stock, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--tree needs patches" in refused.stderr
