"""`graft check` passes the recipes for particular cards, with configs of their models' sizes."""

import pytest

from graft.settings import Settings, flag
from scripts.lib import shapes
from tests.launch.described import check_all
from tests.test_compose import ROOT, compose_is_installed, recipe_service  # noqa: F401

HYBRID = shapes.QWEN3_5_9B | {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
MODELS = {
    "Qwen/Qwen3-8B": shapes.QWEN3_8B,
    "z-lab/Qwen3-8B-DFlash-b16": shapes.QWEN3_8B_DFLASH,
    "Qwen/Qwen3.6-27B-FP8": HYBRID
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    | {"num_attention_heads": 24, "linear_num_value_heads": 48}
    | {
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    },
    "Qwen/Qwen3.5-35B-A3B": HYBRID
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"num_experts": 256, "moe_intermediate_size": 512},
}
# The card, and whether its trees are one path.
RECIPES = {
    "two-3090s": ("RTX-3090", True),
    "dgx-spark": ("GB10", False),
    "prefill": ("H100", False),
    "decode": ("H100", False),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    paths = {
        name: shapes.write_config(tmp_path_factory.mktemp("model"), config)
        for name, config in MODELS.items()
    }
    jobs = {}
    for name, (gpu, _) in RECIPES.items():
        server = recipe_service(ROOT / "recipes" / f"{name}.env")
        variables = {name: value or "" for name, value in server["environment"].items()}
        given = Settings.read(environ=variables).given()
        words = [*server["command"], "--gpu", gpu]
        for setting in given.keys() - {"control", "stable_topk"}:
            words += [flag(setting), str(given[setting])]
        jobs[name] = [paths.get(word, word) for word in words]
    return check_all(jobs)


@pytest.mark.parametrize("name", RECIPES)
def test_it_starts_with_its_whole_context(found, name):
    assert (found[name]["verdict"], found[name]["refusal"]) == ("starts", None)
    assert not found[name]["kv_cache"]["shortens"]
    assert bool(found[name]["features"]["tree"]["note"]) == RECIPES[name][1]
