"""The shipped record holds all that our source uses of vLLM."""

import argparse
import collections
import dataclasses
import logging
import pathlib
import types

import numpy as np
import pytest
import torch

from graft.patcher.package import Package
from graft.patcher.record import COMMAND, RECORD, format_record
from graft.patcher.scan import REPOSITORY
from graft.patcher.scopes import scopes_in
from graft.patcher.usage import scan
from graft.settings import Settings
from tests.patcher.copies import PATCHES

# Where an attribute may come from, if it is neither vLLM's nor ours.
FOREIGN_TYPES = (
    *(str, bytes, int, float, list, set, dict, type, types.FunctionType, collections.deque),
    *(collections.namedtuple("Any", ""), dataclasses.Field, logging.Logger, pathlib.Path),
    BaseException,
    *(argparse.ArgumentParser, argparse._SubParsersAction),
    *(np.ndarray, torch.Tensor, torch.nn.Module, torch.cuda.Event),
)
FOREIGN_NAMES = {
    *("__dataclass_fields__", "__path__", "__wrapped__"),
    "model_tag",  # of parsed flags
    "chat_template",  # Transformers
    "deep_copy",  # llguidance
    *("accept_string", "fill_next_token_bitmask", "is_completed", "rollback"),  # xgrammar
    *("decoded_vocab", "tokenizer_info", "traverse_draft_tree"),  # xgrammar
    *("priority_range", "shared_memory_per_block_optin", "weight"),  # torch
    *("attr", "fn", "handle", "value", "warmup"),  # Triton
    *("attention_bias", "hidden_activation", "num_attention_heads", "rms_norm_eps"),  # config.json
}


@pytest.fixture(scope="module")
def found():
    return scan(REPOSITORY, Package.find(), PATCHES)


def test_the_record_is_up_to_date(found):
    assert not found.missing()
    derived, shipped = format_record(found.record()), RECORD.read_text()
    assert derived.splitlines() == shipped.splitlines(), f"Run `{COMMAND}`."


def test_every_attribute_is_vllms_or_ours_or_another_librarys(found):
    scopes = (scope for module in found.sources.ours.values() for scope in scopes_in(module))
    known = {
        *(name for scope in scopes if scope.is_class for name in scope.bindings),
        *(name for kind in FOREIGN_TYPES for name in dir(kind)),
        *(setting.name for setting in dataclasses.fields(Settings)),
        *FOREIGN_NAMES,
        # These are of our modules that are imported by name.
        *("EXPERIMENT", "KIND", "add_arguments", "install", "learn"),
    }
    unexplained = [
        f"{file}: {', '.join(names)}"
        for file, user in found.users.items()
        if (names := sorted(name for name in user.untyped - known if not name.startswith("graft")))
    ]
    assert not unexplained, (
        "Annotate the object that has these attributes, or add `Uses vllm.module.Class` to the "
        "file's docstring. If it is another library's, add it to this test.\n"
    ) + "\n".join(unexplained)
