"""Whole servers with trees and with no speculation give the same answers."""

import json
from pathlib import Path

import pytest

from tests.models import CHAT_TEMPLATE
from tests.servers import server

pytestmark = [pytest.mark.emulated, pytest.mark.thorough]

PAIR = Path(__file__).parents[1] / "pairs" / "dense"
FIELDS = {"path": {"enum": ["setup.py", "self.name"]}, "is_new": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}


def answers(started, bodies):
    """Each one's tokens, and its calls."""
    choices = [started.chat(**body, return_token_ids=True)["choices"][0] for body in bodies]
    return [
        (each["token_ids"], [call["function"] for call in each["message"].get("tool_calls") or []])
        for each in choices
    ]


def test_strict_tool_calls_get_trees(tmp_path):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}}
        for name in ("read", "write")
    ]
    common = {"tools": tools, "seed": 1, "max_tokens": 200, "ignore_eos": False}
    common |= {"logit_bias": {"0": 100}, "frequency_penalty": 2}  # so that it comes to an end
    choices = ["required", {"type": "function", "function": {"name": "write"}}]
    bodies = [common | {"tool_choice": choice} for choice in choices]
    bodies.append(common | {"tool_choice": "auto", "logit_bias": {}, "max_tokens": 16})
    flags = [str(PAIR / "target"), "--chat-template", CHAT_TEMPLATE]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with server(tmp_path, *flags) as plain:
        expected = answers(plain, bodies)
    flags += ["--drafter", str(PAIR / "dflash"), "--tree", "best-first", "--nodes", "15"]
    with server(tmp_path, *flags) as tree:
        assert answers(tree, bodies) == expected
        assert tree.metric("graft:side_branch_rescues_total") > 0
    for _, (call,) in expected[:2]:
        assert json.loads(call["arguments"]).keys() == FIELDS.keys()


@pytest.mark.parametrize("family", ["qwen3_5_with_mtp", "latent_with_mtp", "sparse_with_mtp"])
def test_other_kinds_of_layer_start_with_the_default_flags(models, tmp_path, family):
    target, bodies = getattr(models, family), [{"seed": 1, "max_tokens": 24}, {"temperature": 0}]
    common = [target, "--tokenizer-mode", "hf", "--load-format", "dummy"]
    with server(tmp_path, *common) as plain:
        expected = answers(plain, bodies)
    with server(tmp_path, *common, "--drafter", target, "--tree", "best-first") as tree:
        assert answers(tree, bodies) == expected
        assert tree.metric("graft:nodes_verified_total") > 0
