import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import EngineArgs

from graft.errors import GraftError
from graft.launch.drafter import speculative_config
from scripts.lib.shapes import write_config
from tests.models import SHAPE

LLAMA = transformers.LlamaConfig(**SHAPE).to_dict() | {"architectures": ["LlamaForCausalLM"]}


def read(folder, config, depth=None, model="target"):
    (folder / "config.json").write_bytes(config.encode())
    result = speculative_config(model, str(folder), depth)
    return result["method"], result["num_speculative_tokens"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"architectures": ["DFlashDraftModel"], "block_size": 16}, ("dflash", 15)),
        ({"dflash_config": {"block_size": 8, "sample_from_anchor": True}}, ("dflash", 8)),
        ({"architectures": ["Qwen3DSparkModel"], "block_size": 7}, ("dspark", 7)),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, ("eagle3", 4)),
        ({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32000}, ("eagle3", 4)),
        ({"speculators_model_type": "eagle3"}, ("eagle3", 4)),
        ({"model_type": "gemma4_assistant"}, ("mtp", 4)),
        ({"architectures": ["LlamaForCausalLM"]}, ("draft_model", 4)),
    ],
)
def test_kind_and_depth_come_from_the_config(tmp_path, config, expected):
    assert read(tmp_path, json.dumps(config)) == expected
    assert read(tmp_path, "\ufeff" + json.dumps(config, indent=1).replace("\n", "\r\n")) == expected
    assert read(tmp_path, json.dumps(config), depth=2) == (expected[0], 2)


def test_a_model_named_as_its_own_drafter_uses_its_mtp_head(tmp_path):
    assert read(tmp_path, '{"num_nextn_predict_layers": 1}', model=str(tmp_path)) == ("mtp", 4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "Cannot read config.json"),
        ("[]", "not a JSON object"),
        ('{"dflash_config": {}}', "--depth"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, config, cause):
    with pytest.raises(GraftError, match=cause):
        read(tmp_path, config)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(GraftError, match="no-such-folder"):
        speculative_config("target", str(tmp_path / "no-such-folder"), None)


def speculators(kind, tokens):
    proposals = {"proposal_methods": [{"speculative_tokens": tokens}]}
    return {
        "speculators_model_type": kind,
        "speculators_config": proposals | {"verifier": {"name_or_path": "a/b"}},
        "transformer_layer_config": LLAMA,
    }


MUSE = {"model_type": "muse_glimmer_assistant", "block_size": 16}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (speculators("dflash2", 15), ("dflash", 15)),
        (speculators("dspine", 7), ("dflash", 7)),
        (speculators("eagle3", 3), ("eagle3", 3)),
        (MUSE, ("dflash", 15)),
        (MUSE | {"architectures": ["MuseGlimmerAssistantModel"]}, ("dflash", 15)),
        (LLAMA | {"num_hidden_layers": 1}, ("eagle", 4)),
        (LLAMA | {"architectures": ["EagleLlamaForCausalLM"]}, ("eagle", 4)),
        (LLAMA, ("draft_model", 4)),
    ],
)
def test_published_formats_are_read_as_vllm_reads_them(tmp_path, config, expected):
    assert read(tmp_path, json.dumps(config)) == expected


@pytest.mark.parametrize(("weight", "kind"), [("fc", "eagle"), ("lm_head", "draft_model")])
def test_weights_tell_eagle_1_from_a_model_of_one_layer(tmp_path, weight, kind):
    save_file({f"{weight}.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert read(tmp_path, json.dumps(LLAMA | {"num_hidden_layers": 1}))[0] == kind


def test_a_format_that_vllm_refuses_is_refused_in_its_words(tmp_path):
    with pytest.raises(GraftError, match=r"P-EAGLE .* is not supported"):
        read(tmp_path, json.dumps(speculators("peagle", 3)))


@pytest.mark.parametrize(("name", "depth"), [("moe_with_mtp", 4), ("three_layer_mtp", 3)])
def test_an_mtp_head_gets_a_depth_that_vllm_accepts(models, name, depth):
    model = getattr(models, name)
    arguments = EngineArgs(model, speculative_config=speculative_config(model, model, None))
    assert arguments.create_engine_config().num_speculative_tokens == depth


@pytest.mark.parametrize(
    ("name", "change", "mismatch"),
    [
        ("dflash", {"hidden_size": 128}, "hidden states of 128 values, and the model's have 64"),
        ("dflash", {"vocab_size": 2048}, "vocabulary has 2048 tokens"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 5]}}, "layer 6, and the model has 2"),
        ("eagle3", {"target_hidden_size": 32}, "hidden states of 32 values"),
    ],
)
def test_a_drafter_of_another_model_is_refused_before_weights_load(
    models, tmp_path, name, change, mismatch
):
    config = json.loads(Path(getattr(models, name), "config.json").read_text())
    chain = speculative_config(models.dense, write_config(tmp_path, config | change), None)
    with pytest.raises(ValueError, match=f"was not made for .*{mismatch}"):
        EngineArgs(models.dense, speculative_config=chain).create_engine_config()
