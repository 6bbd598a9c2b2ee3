"""The patched vLLM beside an unpatched one."""

import json
import os
import subprocess
import sys

import pytest

from scripts.lib.stock import stock_environment

pytestmark = pytest.mark.emulated

GENERATE = """
import json, sys, vllm
from graft.launch.drafter import speculative_config

model, drafter = sys.argv[1:]
llm = vllm.LLM(model, speculative_config=speculative_config(model, drafter, None))
params = [vllm.SamplingParams(temperature=t, seed=1, max_tokens=10, logprobs=2) for t in (0, 1)]
outputs = [each.outputs[0] for each in llm.generate(["abc", "gfe"], params)]
results = [(each.token_ids, each.cumulative_logprob) for each in outputs]
print("RESULT", json.dumps({"hooked": "graft.hooks" in sys.modules, "results": results}))
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return stock_environment(tmp_path_factory.mktemp("stock"))


def generate(models, variables):
    command = [sys.executable, "-c", GENERATE, models.dense, models.dflash]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_with_nothing_on_the_output_equals_stock(models, stock):
    patched, unpatched = (
        json.loads(generate(models, variables).stdout.split("RESULT")[1].splitlines()[0])
        for variables in ({}, stock)
    )
    assert (patched["hooked"], unpatched["hooked"]) == (True, False)
    assert patched["results"] == unpatched["results"]


def test_an_unpatched_vllm_refuses_to_start_with_a_tree(models, stock):
    refused = generate(models, stock | {"GRAFT_TREE": "star"})
    assert refused.returncode != 0
    assert "--tree needs patches" in refused.stderr and "Run `graft patch`" in refused.stderr


def test_graft_serve_refuses_an_unpatched_vllm(stock):
    command = [sys.executable, "-m", "graft", "serve", "model", "--tree", "star"]
    refused = subprocess.run(command, env=os.environ | stock, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--tree needs patches" in refused.stderr
