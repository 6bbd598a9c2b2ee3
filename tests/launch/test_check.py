"""Test `graft check`, and through it vLLM's own choice of backends on each generation of GPUs."""

import re
from pathlib import Path

import psutil
import pytest

from graft.cli import main
from graft.launch import check, gpus
from tests.launch.configs import write_configs
from tests.launch.described import check_all

pytestmark = pytest.mark.emulated

DOCS = Path(__file__).parents[2] / "docs/reference/support.md"
# Each row of the table of families: the architecture, and whether each feature works.
FAMILIES = {
    row[1]: [cell.split()[0].startswith("yes") for cell in row[2].split("|")]
    for row in re.finditer(r"^\|[^|]*\| `(\w+For\w+)` \|(.*)\|$", DOCS.read_text(), re.MULTILINE)
}
FP8_KV, INT4_KV = "--kv-cache-dtype fp8", "--kv-cache-dtype int4_per_token_head"
CONNECTOR = '{"kv_connector":"ExampleConnector","kv_role":"kv_both"}'
NIXL = CONNECTOR.replace("Example", "Nixl")
ELASTIC = "--enable-eplb --eplb-config.use_async=false --enable-elastic-ep"
# The GPU and flags, vLLM's default, and what trees get.
ATTENTION = [
    ("A100", "FLASH_ATTN", "FLASH_ATTN"),
    ("A10", "FLASH_ATTN", "FLASH_ATTN"),
    (f"RTX-3090 {FP8_KV}", "FLASHINFER", "FLASHINFER"),
    ("RTX-3090 --kv-cache-dtype int8_per_token_head", "TRITON_ATTN", "TRITON_ATTN"),
    ("B200 --attention-backend FLASHINFER", "FLASHINFER", "FLASHINFER"),
    (f"L4 {FP8_KV}", "FLASHINFER", "TRITON_ATTN"),
    (f"H100 {FP8_KV}", "FLASH_ATTN", "FLASH_ATTN"),
    ("B200", "FLASHINFER", "FLASH_ATTN"),
    (f"RTX-5090 {FP8_KV}", "FLASHINFER", "TRITON_ATTN"),
]
BY_PLACE = "FLASHINFER_MLA_SPARSE_SM90"  # counts a row's keys as if the rows were a chain
# The model and flags, and what they get.
SPARSE_ATTENTION = {
    "glm-flash --tree path": BY_PLACE,
    "glm-flash --tree best-first": "FLASH_ATTN_MLA_SPARSE",
    "glm-flash --tree best-first --kv-cache-dtype fp8_ds_mla": "FLASHMLA_SPARSE",
    "glm-flash --tree best-first --gpu B200": "FLASHINFER_MLA_SPARSE",
    "sparse --tree best-first": "FLASH_ATTN_MLA_SPARSE",
}
EXPERTS = ["A100", "L4", "H100", "B200", "RTX-5090"]
REFUSED = {
    "dense --tree best-first --attention-backend FLEX_ATTENTION": "Leave out --attention-b",
    f"dense --tree best-first {INT4_KV}": "Give --kv-cache-dtype bfloat16",
    "dense --tree best-first --gpu T4": "before Ampere",
    "dense --tree best-first --runner pooling": "--runner pooling",
    f"delta --tree best-first --kv-transfer-config {NIXL}": "a KV connector on a hybrid",
    "moe --trunc 0.3": "Give --drafter",
    "moe --trunc 0.3 --drafter moe-dflash --moe-backend flashinfer_cutlass": "Leave out --moe-b",
    "pooled --tree best-first": "the sparse attention of DeepseekV4ForCausalLM",
    "latent --tree best-first --enable-lora": "LoRA on a model with MLA",
    "sparse --stable-topk -tp 2 -dcp 2": "does not cover decode context parallelism",
    f"sparse --tree best-first --attention-backend {BY_PLACE}": "Leave out --attention-b",
    f"glm-flash --tree best-first {FP8_KV}": "Give --kv-cache-dtype fp8_ds_mla",
    "dense --tree star": "Give --drafter",
    "delta --tree best-first --pipeline-parallel-size 2": (
        "with --pipeline-parallel-size on a hybrid"
    ),
    f"dense --tree best-first {INT4_KV} --dtype half": "Give --kv-cache-dtype float16",
    "prefix-lm --tree best-first": "Give --language-model-only",
    # In these, mending the flags would only lead to the model's or the GPU's refusal.
    "pooled --tree star": "the sparse attention of DeepseekV4ForCausalLM",
    "chunked --trunc 0.3": "sends dead drafts to experts",
    "dense --tree star --gpu T4": "before Ampere",
}
# These name the cause, and no one flag that mends it.
WRONG = {
    "dense --drafter moe-dflash": "was not made for",
    "dense --max-model-le x": "vllm serve: argument --max-model-len",
    "dense --tree best-first --max-model-len 258": "63 nodes need a context of 259 tokens",
    "glm-flash --tree branches --drafter glm-flash": "pooled indexer cannot draft branches",
    f"dense --tree branches --drafter eagle3 --gpu A100 {FP8_KV}": "FlashInfer cannot draft",
    "kda --tree best-first --nodes 64": "at most 63 nodes",
    "dense --enable-auto-tool-choice": "requires --tool-call-parser",
    "dense --gpu T4 --dtype bfloat16": "Bfloat16 is only supported",
    "sparse --tree best-first -pp 2 --gpu A100": "No valid attention backend",
}
SIXTEEN_BLOCKS = "dense --block-size 16 --num-gpu-blocks-override 16 --max-model-len"
TOO_LARGE = {
    "8b --gpu sm_86:12": "The weights do not fit. Use --tensor-parallel-size 2",
    "8b --gpu L4": "The KV cache does not fit. Use --max-model-len auto.",
    "odd-experts --gpu sm_90:3": "Use --tensor-parallel-size 4 --enable-expert-parallel.",
    f"{SIXTEEN_BLOCKS} 241": "The KV cache does not fit. Use --max-model-len auto.",
}
UNKNOWN = {
    "no-tokenizer": "ValueError in transformers",
    "odd-heads -tp 4": "assert self.total_num_kv_heads % tp_size == 0",
}
# GiB on a GPU for 8,192 tokens. A layer holds 4 KiB a token: 8 keys and values, of 128 numbers.
KV = "--max-model-len 8192"
LAYER = 8192 * 4096 / 2**30
KV_GIB = {
    f"8b {KV}": 36 * LAYER,
    f"8b {KV} {FP8_KV}": 36 * LAYER / 2,
    f"8b {KV} -tp 16": 36 * LAYER / 8,  # a KV head is not split
    f"8b {KV} -pp 2": 18 * LAYER,
    f"8b {KV} --drafter 8b-dflash": (36 + 5) * LAYER,
}
OTHERS = [
    "8b --drafter 8b-dflash --tree best-first --gpu L4",
    "dense --gpu B200",
    "Glm4MoeForCausalLM --api-key S3CRET -tp 2",
    "Gemma3ForConditionalGeneration --tree best-first --language-model-only",
    "moe --drafter moe-dflash",
    f"moe --tree best-first -dp 2 -ep {ELASTIC}",
    f"{SIXTEEN_BLOCKS} 240",
]
ALLOWED = [
    "dense --tree best-first --max-model-len 259",
    "dense --tree best-first --enable-lora",
    "dense --tree best-first --kv-offloading-size 4",
    "dense --tree best-first --enable-sleep-mode",
    "sparse --tree best-first --stable-topk -tp 8",
    "latent --tree best-first --trunc 0.3 --drafter latent-drafter",
    "moe --tree best-first -dp 2 -ep",
    "kda --tree best-first",
    "delta --tree best-first --drafter delta-dflash --gpu A100 --kv-cache-dtype fp8_e5m2",
    f"dense --tree best-first --kv-transfer-config {CONNECTOR}",
    "moe --tree best-first -tp 2 -ep --enable-eplb --eplb-config.use_async=false",
    *(f"{name} --tree auto --stable-topk" for name in ("qsa", "blocks")),
    *(
        f"glm-flash --tree {tree} --trunc 0.3 --stable-topk --drafter glm-flash"
        for tree in ("best-first", "path")
    ),
    "pooled --tree auto --trunc 0.3 --stable-topk",
    "candidates --tree auto --stable-topk --language-model-only",
    *(f"{name} --tree best-first --drafter {name}-dflash" for name in ("delta", "mamba", "rank")),
    *(
        f"{name} --tree best-first {flags}"
        for name in ("latent", "sparse")
        for flags in (FP8_KV, "--gpu B200")
    ),
    "latent --tree best-first --gpu A100",
    *(
        f"dense --tree best-first --drafter {name}"
        for name in ("dspark", "dspine", "dflash2", "eagle1")
    ),
    "dense --tree branches --drafter eagle3",
    "gemma --tree best-first --drafter assistant",
]

# What `--tree auto` notes. Whole trees have no note.
AUTO = {
    "dense --tree auto": None,
    "delta --tree auto --drafter delta-dflash": None,
    "sparse --tree auto": None,
    f"sparse --tree auto --attention-backend {BY_PLACE}": f"the {BY_PLACE} attention",
    "kda --tree auto": None,
    "glm-flash --tree auto": None,
    f"glm-flash --tree auto {FP8_KV}": f"the {BY_PLACE} attention",
    "glm-flash --tree auto --gpu B200": "One path, but --tree best-first works too",
    "pooled --tree auto": "the sparse attention of DeepseekV4ForCausalLM",
    "chunked --tree auto": None,
    "dense --tree auto -pp 2": "best-first works too",
    "delta --tree auto -pp 2": "--pipeline-parallel-size on a hybrid",
    "narrow-values --tree auto": None,
    "prefix-lm --tree auto": "bidirectional attention over images",
    "latent --tree auto --enable-lora": "LoRA on a model with MLA",
    "dense --tree auto --attention-backend FLEX_ATTENTION": "the FLEX_ATTENTION attention",
    "dense --tree auto --gpu B200 --attention-backend FLASHINFER": "best-first works too",
    f"dense --tree auto --gpu A100 {FP8_KV}": None,
    f"dense --tree auto --drafter dense --gpu A100 {FP8_KV}": None,
    f"dense --tree auto --drafter eagle3 --gpu A100 {FP8_KV}": "best-first works too",
    "dense --tree auto --kv-cache-dtype fp8_per_token_head": None,
    "gemma --tree auto --kv-cache-dtype int8_per_token_head": None,
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Return the answers by the command's words, in which a model goes by its name here."""
    paths = write_configs(tmp_path_factory.mktemp("configs"), FAMILIES)
    lines = [
        *(
            f"dense --gpu {gpu}{tree}"
            for gpu, *_ in ATTENTION
            for tree in ("", " --tree best-first")
        ),
        *(f"moe --drafter moe-dflash --trunc 0.3 --gpu {gpu}" for gpu in EXPERTS),
        *(f"{name} --drafter {name}-drafter" for name in FAMILIES),
        *SPARSE_ATTENTION,
        *REFUSED,
        *WRONG,
        *TOO_LARGE,
        *UNKNOWN,
        *KV_GIB,
        *ALLOWED,
        *AUTO,
        *OTHERS,
    ]
    default = {True: [], False: ["--gpu", "H100"]}
    return check_all(
        {
            line: [paths.get(word, word) for word in line.split()] + default["--gpu " in line]
            for line in lines
        }
    )


def test_a_new_process_that_finds_the_model_in_vllms_cache_gives_the_same_answer(found, tmp_path):
    """It then reads the configuration with none of the model's modules imported."""
    words = [write_configs(tmp_path, FAMILIES)["dense"], "--tree", "auto", "--gpu", "H100"]
    (again,), first = check_all({"again": words}).values(), found["dense --tree auto"]
    assert again["code"] == 0 and again["backends"] == first["backends"]


@pytest.mark.parametrize(("gpu", "stock", "ours"), ATTENTION)
def test_trees_get_an_attention_backend_that_they_run_on(found, gpu, stock, ours):
    plain, tree = found[f"dense --gpu {gpu}"], found[f"dense --gpu {gpu} --tree best-first"]
    assert (plain["backends"]["attention"], tree["backends"]["attention"]) == ([stock], [ours])
    assert tree["code"] == 0


@pytest.mark.parametrize("line", SPARSE_ATTENTION)
def test_side_branches_get_a_sparse_backend_that_reads_each_rows_own_keys(found, line):
    assert found[line]["code"] == 0
    assert SPARSE_ATTENTION[line] in found[line]["backends"]["attention"]
    assert (BY_PLACE in found[line]["backends"]["attention"]) == ("path" in line)


@pytest.mark.parametrize("gpu", EXPERTS)
def test_truncation_gets_experts_that_skip_dead_rows(found, gpu):
    result = found[f"moe --drafter moe-dflash --trunc 0.3 --gpu {gpu}"]
    assert (result["code"], result["backends"]["moe"]) == (0, ["TritonExperts"])
    assert "FlashInfer" in found["moe --drafter moe-dflash"]["backends"]["moe"][0]


@pytest.mark.parametrize("line", REFUSED | WRONG)
def test_what_was_asked_for_and_cannot_run_is_refused_with_the_reason(found, line):
    assert (found[line]["code"], found[line]["verdict"]) == (check.REFUSED, "refused")
    assert (REFUSED | WRONG)[line] in found[line]["refusal"]


@pytest.mark.parametrize("line", REFUSED | TOO_LARGE)
def test_the_server_starts_with_each_remedy_that_is_printed(found, line):
    remedies = found[line]["remedies"]
    assert remedies
    assert {text: each["refusal"] for text, each in remedies.items()} == dict.fromkeys(remedies)


def test_every_flag_that_is_in_the_way_is_named_at_once(found):
    assert "with --enable-elastic-ep" in found[OTHERS[5]]["refusal"]


@pytest.mark.parametrize("line", UNKNOWN)
def test_layers_that_cannot_be_built_give_unknown_and_no_promise(found, line):
    result = found[line]
    assert (result["code"], result["verdict"]) == (check.UNKNOWN, "unknown")
    assert UNKNOWN[line] in result["unchecked"] and result["unchecked"] in result["refusal"]
    assert not (result["starts"] or result["env"] or result["features"]["tree"]["works"])
    assert re.search(r"trees +unknown\. .*as given +UNKNOWN\.", check.describe(result), re.DOTALL)


@pytest.mark.parametrize("line", KV_GIB)
def test_the_kv_cache_is_counted_for_each_gpu(found, line):
    # vLLM adds the null block, and blocks for the drafts.
    assert 0 <= found[line]["kv_cache"]["gib_a_gpu"] - round(KV_GIB[line], 2) < 0.035
    assert found[line]["code"] == 0


def test_a_context_of_one_token_too_many_does_not_fit(found):
    fits, too_long = (found[f"{SIXTEEN_BLOCKS} {tokens}"] for tokens in (240, 241))
    assert (fits["code"], too_long["code"]) == (0, check.TOO_LARGE)
    assert too_long["kv_cache"]["longest"] == 15 * 16  # the null block holds nothing


def test_lines_for_env_that_change_a_backend_say_so(found):
    attention, experts = (check.describe(found[OTHERS[each]]) for each in (1, 4))
    assert (
        "\n# These lines change the attention backend from FLASHINFER to FLASH_ATTN." in attention
    )
    assert re.search(r"\n# These lines change the MoE backend from Flash\w+ to TritonExp", experts)
    assert found["dense --gpu B200 --tree best-first"]["env_notes"] == []


def test_lines_for_env_that_do_not_fit_say_so(found):
    assert "do not start as they are. The weights" in found["8b --gpu sm_86:12"]["env_notes"][-1]


def test_every_answer_keeps_the_fields_and_types_of_version_1(found):
    text, table = str | None, dict | None
    types = {"model": str, "architecture": text, "gpu": dict, "starts": bool, "refusal": text}
    types |= {"features": dict, "drafter": table, "mtp_head": bool, "backends": dict}
    types |= {"weights": table, "unchecked": text, "env": dict}
    for result in found.values():
        assert result["version"] == 1
        assert all(isinstance(result[name], kind) for name, kind in types.items())
        assert result["starts"] == (result["refusal"] is None) == (result["code"] == 0)
        assert all(each["works"] is (not each["reason"]) for each in result["features"].values())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_table_of_families_is_true(found, name):
    result = found[f"{name} --drafter {name}-drafter"]
    assert (result["refusal"], result["unchecked"], result["architecture"]) == (None, None, name)
    assert [each["works"] for each in result["features"].values()] == FAMILIES[name]
    assert result["env"]["TREE"] == "auto"
    is_path = f"`{name}` | yes, one path" in DOCS.read_text()
    assert bool(result["features"]["tree"]["note"]) == is_path


@pytest.mark.parametrize("line", ALLOWED)
def test_rarer_drafters_offloading_and_other_layers_start(found, line):
    assert (found[line]["refusal"], found[line]["unchecked"], found[line]["code"]) == (
        None,
        None,
        0,
    )


@pytest.mark.parametrize("line", AUTO)
def test_auto_starts_with_one_path_where_whole_trees_are_refused(found, line):
    result, tree = found[line], found[line]["features"]["tree"]
    assert result["verdict"] in ("starts", "too_large") and tree["works"]
    assert AUTO[line] in tree["note"] if AUTO[line] else tree["note"] is None


@pytest.mark.parametrize("name", ["qsa", "blocks"])
def test_the_stable_topk_knows_a_sparse_model_by_any_of_its_names(found, name):
    assert found[f"{name} --tree auto --stable-topk"]["features"]["stable_topk"]["works"]


def test_one_path_keeps_vllms_own_attention_backend(found):
    assert found[f"dense --tree auto --gpu A100 {FP8_KV}"]["backends"]["attention"] == [
        "FLASHINFER"
    ]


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


def test_with_a_drafter_the_context_is_shortened_to_what_fits(found):
    cache = found[OTHERS[0]]["kv_cache"]
    free = 22 - 2 - found[OTHERS[0]]["weights"]["gib"]
    assert cache["longest"] == pytest.approx(free * 2**30 / ((36 + 5) * 4096), rel=0.02)
    assert cache["shortens"] and cache["fits"]


@pytest.mark.parametrize("line", TOO_LARGE)
def test_what_does_not_fit_gets_its_own_exit_code(found, line):
    assert found[line]["code"] == check.TOO_LARGE
    text = " ".join(check.describe(found[line]).split())
    assert TOO_LARGE[line] in text.partition("as given DOES NOT START. ")[2].partition("#")[0]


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
    assert "H100, H20, H200" in capsys.readouterr().err


def test_this_machines_gpu_is_the_first_visible_one(monkeypatch, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\n[ "$3" = --id=1 ] || echo "T4, 7.5, 15360 MiB"\necho "L4, 8.9, 23040 MiB"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.installed().name == "T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert gpus.installed() == gpus.Gpu("L4", 89, 22.5)
    tool.write_text('#!/bin/sh\necho "NVIDIA GB10, 12.1, [N/A]"\n')
    shared = pytest.approx(psutil.virtual_memory().total / 2**30, abs=0.1)
    assert gpus.installed() == gpus.Gpu("NVIDIA GB10", 121, shared)


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("NVIDIA H20", "H20"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GH200 144G HBM3e", "GH200-144G"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA GB10", "GB10"),
        ("NVIDIA GeForce RTX 5080", "RTX-5080"),
    ],
)
def test_a_card_is_known_by_the_name_that_its_driver_prints(printed, name):
    assert gpus.named(printed).name == name
