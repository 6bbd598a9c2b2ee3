"""With no drafter, a server on a GPU drafts from successors unless told otherwise."""

import importlib
from unittest import mock

import pytest
from transformers import AutoTokenizer
from vllm import EngineArgs
from vllm.platforms import current_platform

from graft.experimental.tree import EXPERIMENT
from graft.experimental.tree.adapters.successors.writer import Writer
from graft.settings import Settings

pytestmark = pytest.mark.emulated


@pytest.fixture
def target(request):
    return str(request.config.rootpath / "tests/pairs/dense/target")


@pytest.mark.parametrize(
    ("given", "changes", "is_cuda", "expected"),
    [
        ({}, {}, True, "auto"),
        ({"tree": "auto"}, {}, True, "auto"),
        ({"successors": "off"}, {}, True, "off"),
        ({"tree": "path"}, {}, True, None),
        ({}, {"speculative_config": "a drafter's"}, True, None),
        ({}, {"kv_transfer_config": "a connector's"}, True, None),
        ({}, {}, False, None),
    ],
)
def test_the_default(target, given, changes, is_cuda, expected):
    config = EngineArgs(target).create_engine_config()
    vars(config).update(changes)
    for module in ("choice", "successors.choice"):  # on the true platform
        importlib.import_module(f"graft.experimental.tree.adapters.{module}")
    with mock.patch.object(current_platform, "is_cuda", lambda: is_cuda):
        settings = EXPERIMENT.resolve(config, Settings(**{"tree": "best-first"} | given))
    assert settings.successors == expected


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("if {{ messages[0].content }}:", "if x:"),
        ("{{ raise_exception('An image is needed.') }}", "x\n\n"),
        (None, "x\n\n"),
    ],
)
def test_a_chat_becomes_plain_text_where_the_template_takes_none(target, template, text):
    writer = object.__new__(Writer)
    writer.tokenizer = AutoTokenizer.from_pretrained(target)
    writer.tokenizer.chat_template = template
    assert writer.tokenizer.decode(writer._encode([{"role": "user", "content": "x"}])) == text
