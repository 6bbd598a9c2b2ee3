"""`graft check`, and through it vLLM's own choice of backends on each generation of GPUs."""

import re
from pathlib import Path

import pytest
import transformers

from graft.cli import main
from graft.launch import check, gpus
from scripts.lib import shapes
from tests.launch.described import check_all

pytestmark = pytest.mark.emulated

DOCS = Path(__file__).parents[2] / "docs/checking.md"
# Each row of the table of families: the architecture, and whether each feature works.
FAMILIES = {
    row[1]: [cell.split()[0].startswith("yes") for cell in row[2].split("|")]
    for row in re.finditer(r"^\|[^|]*\| `(\w+For\w+)` \|(.*)\|$", DOCS.read_text(), re.MULTILINE)
}
TWO_LAYERS = {"num_hidden_layers": 2}
FP8_KV = "--kv-cache-dtype fp8"
CONNECTOR = '{"kv_connector":"ExampleConnector","kv_role":"kv_both"}'
ELASTIC = "--enable-eplb --eplb-config.use_async=false --enable-elastic-ep"
# The GPU and flags, vLLM's default, and what trees get.
ATTENTION = [
    ("A100", "FLASH_ATTN", "FLASH_ATTN"),
    ("A10", "FLASH_ATTN", "FLASH_ATTN"),
    (f"L4 {FP8_KV}", "FLASHINFER", "TRITON_ATTN"),
    (f"H100 {FP8_KV}", "FLASH_ATTN", "FLASH_ATTN"),
    ("B200", "FLASHINFER", "FLASH_ATTN"),
    (f"RTX-5090 {FP8_KV}", "FLASHINFER", "TRITON_ATTN"),
]
EXPERTS = ["A100", "L4", "H100", "B200", "RTX-5090"]
REFUSED = {
    "dense --tree best-first --gpu B200 --attention-backend FLASHINFER": "Give --attention-backend",
    f"dense --tree best-first --gpu A100 {FP8_KV}": "Give --kv-cache-dtype bfloat16",
    "dense --tree best-first --gpu T4": "before Ampere",
    "dense --tree best-first --runner pooling": "--runner pooling",
    "dense --drafter moe-dflash": "was not made for",
    "dense --max-model-le x": "vllm serve: argument --max-model-len",
    f"dense --tree best-first --kv-transfer-config {CONNECTOR}": "connector ExampleConnector",
    "moe --trunc 0.3": "Give --drafter",
    "moe --trunc 0.3 --drafter moe-dflash --moe-backend flashinfer_cutlass": "--moe-backend triton",
    f"moe --tree best-first -dp 2 -ep {ELASTIC}": "--enable-elastic-ep",
    "kda --tree best-first": "do not work with MultiHeadLatentAttention layers",
    "pooled --tree best-first": "the sparse attention of DeepseekV4ForCausalLM",
    "latent --tree best-first --enable-lora": "LoRA on a model with MLA",
    "sparse --stable-topk --monokernel": "does not cover --monokernel",
}
OTHERS = [
    "8b --drafter 8b-dflash --tree best-first --gpu L4",
    "8b --gpu sm_86:12",
    "Glm4MoeForCausalLM --api-key S3CRET -tp 2",
    "Gemma3ForConditionalGeneration --tree best-first --language-model-only",
    "moe --drafter moe-dflash",
]
ALLOWED = [
    "dense --tree best-first --kv-offloading-size 4",
    *(f"{name} --tree best-first --drafter {name}-dflash" for name in ("delta", "mamba", "rank")),
    *(
        f"{name} --tree best-first {flags}"
        for name in ("latent", "sparse")
        for flags in (FP8_KV, "--gpu B200")
    ),
    "latent --tree best-first --gpu A100",
    *(f"dense --tree best-first --drafter {name}" for name in ("dspark", "dspine", "eagle1")),
]


def family_config(architecture):
    """Transformers' default for it, with fewer layers."""
    if architecture == "DeepseekV32ForCausalLM":
        return shapes.SPARSE_MLA
    kind = getattr(transformers, architecture).config_class
    config = kind().to_dict() | {"architectures": [architecture], "dtype": "bfloat16"}
    text = config.get("text_config", config)
    text["num_hidden_layers"] = 4
    by_layer = {name: v for name, v in text.items() if "layer" in name or name == "indexer_types"}
    text |= {name: v[:4] for name, v in by_layer.items() if isinstance(v, list)}
    if "Gemma4" in architecture:  # as the larger ones are published
        text["use_bidirectional_attention"] = "vision"
        text["layer_types"][3] = "full_attention"
        text["per_layer_config"] = {"3": next(iter(text["per_layer_config"].values()))}
        config["vision_config"] = transformers.Gemma4VisionConfig(num_hidden_layers=1).to_dict()
    if "Granite" in architecture:
        text["layer_types"][3] = "full_attention"
    if "Lfm2" in architecture:
        text |= {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 2560, "block_dim": 2560}
    if "Lite" in architecture:  # as it is published
        text |= {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    glm = {"num_nextn_predict_layers": 1, "head_dim": 128}
    return config | (glm if architecture == "Glm4MoeForCausalLM" else {})


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By the command's words, in which a model goes by its name here."""
    reads_two = {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]}}
    configs = {
        "8b": shapes.QWEN3_8B,
        "8b-dflash": shapes.QWEN3_8B_DFLASH,
        "dense": shapes.QWEN3_8B | TWO_LAYERS,
        "delta": shapes.QWEN3_5_9B,
        "delta-dflash": shapes.QWEN3_5_9B_DFLASH,
        "mamba": shapes.NEMOTRON_H_8B,
        "mamba-dflash": shapes.NEMOTRON_H_8B_DFLASH,
        "rank": shapes.DEEPSEEK_V32_RANK,
        "rank-dflash": shapes.DEEPSEEK_V32_DFLASH,
        "moe": shapes.QWEN3_30B_A3B | TWO_LAYERS,
        "moe-dflash": shapes.QWEN3_30B_A3B_DFLASH | TWO_LAYERS | reads_two,
        "sparse": shapes.SPARSE_MLA,
        "latent": family_config("DeepseekV3ForCausalLM"),
        "kda": family_config("KimiLinearForCausalLM") | {"mla_use_nope": True},
        "pooled": family_config("DeepseekV4ForCausalLM"),
    }
    spine = {"transfer_dim": 16, "message_dim": 16, "transition_top_k": 4, "block_size": 16}
    block = shapes.QWEN3_8B_DFLASH | TWO_LAYERS | reads_two
    configs["dspark"] = block | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16}
    configs["dspine"] = block | {"architectures": ["DSpineDraftModel"]}
    configs["dspine"]["dflash_config"] = block["dflash_config"] | spine
    llama = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=block["vocab_size"]).to_dict()
    configs["eagle1"] = llama | {"architectures": ["LlamaForCausalLM"]}
    for name in FAMILIES:
        configs[name] = config = family_config(name)
        words = {"vocab_size": config.get("text_config", config)["vocab_size"]}
        configs[f"for-{name}"] = configs["dense"] | words
    folder = tmp_path_factory.mktemp("configs")
    paths = {name: shapes.write_config(folder / name, config) for name, config in configs.items()}
    lines = [
        *(
            f"dense --gpu {gpu}{tree}"
            for gpu, *_ in ATTENTION
            for tree in ("", " --tree best-first")
        ),
        *(f"moe --drafter moe-dflash --trunc 0.3 --gpu {gpu}" for gpu in EXPERTS),
        *(f"{name} --drafter for-{name}" for name in FAMILIES),
        *REFUSED,
        *ALLOWED,
        *OTHERS,
    ]
    default = {True: [], False: ["--gpu", "H100"]}
    return check_all(
        {
            line: [paths.get(word, word) for word in line.split()] + default["--gpu " in line]
            for line in lines
        }
    )


@pytest.mark.parametrize(("gpu", "stock", "ours"), ATTENTION)
def test_trees_get_an_attention_backend_that_they_run_on(found, gpu, stock, ours):
    plain, tree = found[f"dense --gpu {gpu}"], found[f"dense --gpu {gpu} --tree best-first"]
    assert (plain["backends"]["attention"], tree["backends"]["attention"]) == ([stock], [ours])
    assert tree["code"] == 0


@pytest.mark.parametrize("gpu", EXPERTS)
def test_truncation_gets_experts_that_skip_dead_rows(found, gpu):
    result = found[f"moe --drafter moe-dflash --trunc 0.3 --gpu {gpu}"]
    assert (result["code"], result["backends"]["moe"]) == (0, ["TritonExperts"])
    assert "FlashInfer" in found["moe --drafter moe-dflash"]["backends"]["moe"][0]


@pytest.mark.parametrize("line", REFUSED)
def test_what_was_asked_for_and_cannot_run_is_refused_with_the_remedy(found, line):
    assert found[line]["code"] == check.REFUSED
    assert REFUSED[line] in found[line]["refusal"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_table_of_families_is_true(found, name):
    result = found[f"{name} --drafter for-{name}"]
    assert (result["refusal"], result["unchecked"], result["architecture"]) == (None, None, name)
    assert [each["works"] for each in result["features"].values()] == FAMILIES[name]


@pytest.mark.parametrize("line", ALLOWED)
def test_rarer_drafters_offloading_and_other_layers_start(found, line):
    assert (found[line]["refusal"], found[line]["unchecked"], found[line]["code"]) == (
        None,
        None,
        0,
    )


def test_gemma_also_starts_without_its_images(found):
    assert len(FAMILIES) > 10
    assert found[OTHERS[3]]["code"] == 0


def test_the_default_pair_fits_24_gb_and_gets_its_lines(found):
    result = found[OTHERS[0]]
    # 8.19 and 1.05 billion parameters, of two bytes each.
    assert result["weights"]["gib"] == pytest.approx(2 * (8.19 + 1.05) * 1e9 / 2**30, abs=0.02)
    text = check.describe(result)
    assert result["code"] == 0 and "dflash, depth 15" in text and "they fit" in text
    assert "COMPOSE_FILE=compose.yaml:compose/tree.yaml\n" in text and "TREE=best-first\n" in text


def test_weights_that_do_not_fit_get_their_own_exit_code(found):
    assert found[OTHERS[1]]["code"] == check.TOO_LARGE
    text = " ".join(check.describe(found[OTHERS[1]]).split())
    assert "DO NOT FIT. Use --tensor-parallel-size 2" in text


def test_a_models_own_head_is_offered_and_a_secret_is_not_printed(found):
    result = found[OTHERS[2]]
    assert "the model's own MTP head: mtp, depth 4" in check.describe(result)
    assert (result["env"]["DRAFTER"], result["env"]["TRUNC"]) == (result["model"], "0.3")
    assert "S3CRET" not in str(result) and "-tp 2" in result["env"]["VLLM_ARGS"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("rtx4090", "RTX-4090"),
        ("SM_89:24", "sm_89"),
    ],
)
def test_a_gpu_is_known_by_its_usual_names(text, name):
    assert gpus.named(text).name == name


def test_an_unknown_gpu_is_an_error_that_lists_the_known(capsys):
    assert main(["check", "m", "--gpu", "MI300X"]) == 1
    assert "H100, H200" in capsys.readouterr().err


def test_this_machines_gpu_is_the_first_visible_one(monkeypatch, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\n[ "$3" = --id=1 ] || echo "T4, 7.5, 15360 MiB"\necho "L4, 8.9, 23040 MiB"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.installed().name == "T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert gpus.installed() == gpus.Gpu("L4", 89, 22.5)
