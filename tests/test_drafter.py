import json

import pytest

from graft.drafter import speculative_config
from graft.errors import GraftError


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
