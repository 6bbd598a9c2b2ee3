"""Trees under CUDA graphs and async scheduling, in bfloat16.

With --gpu, an engine stops at any host sync in a step.
"""

import pytest
import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.engine.test_offloading import ANSWERS_TOO
from tests.engines import (
    DECODE_GRAPHS,
    NEAR_TIE,
    NGRAM,
    engine,
    engine_with,
    first_difference_gaps,
    greedy,
    random_prompts,
)
from tests.family_models import CHUNK
from tests.image_models import IMAGES_ONLY, image_prompts
from tests.latent_models import SELECTED
from tests.near_ties import ALL_LOGPROBS, seeded_gaps
from tests.precise import Precise, assert_as_exact_as_stock
from tests.tree.traffic import WITHOUT_A, constrained, grammars

pytestmark = pytest.mark.gpu

# With 512 tokens a step, the long prompts are prefilled beside the short ones' trees.
PROMPTS = random_prompts(3, 30, 1, 400, 17, 350, 64)
SHORT = random_prompts(*range(2, 50))
BEST_FIRST = {"tree": "best-first", "nodes": 127}
# Without a width, `--nodes auto` could shrink the tree to its first branch.
ONE_LAUNCH = {"tree": "branches", "width": 4, "draft_path": "kernel"}
RAGGED = {"tree": "best-first", "nodes": "auto"}  # with a mean of 15 nodes, or of 7 with MLA
COMPILED = {"compilation_config": {}}
TRITON = {"attention_backend": "TRITON_ATTN"}
SCALED_FP8 = {"kv_cache_dtype": "fp8", "load_format": "graft_scaled_kv"}
BOTH = {
    "m-rope": {"language_model_only": True},
    "fp8": SCALED_FP8,
    "fp8-ragged": SCALED_FP8,
    "fp8-wide": SCALED_FP8,
    "latent-fp8": SCALED_FP8,
    "int8": {"kv_cache_dtype": "int8_per_token_head"},
    "flashinfer": {"attention_backend": "FLASHINFER"},
    "flashinfer-fp8": SCALED_FP8 | {"attention_backend": "FLASHINFER"},
    "flashinfer-fp8-e5m2": {  # with 16-bit queries, as on Ampere. Otherwise stock vLLM fails.
        "kv_cache_dtype": "fp8_e5m2",
        "attention_config": {"backend": "FLASHINFER", "disable_flashinfer_q_quantization": True},
    },
    "fp8-per-token": {"kv_cache_dtype": "fp8_per_token_head"},
    "float16": TRITON | {"dtype": "float16"},
    "sparse-fp8": {"kv_cache_dtype": "fp8"},
    "latent-triton": {"attention_backend": "TRITON_MLA"},
    "chunked": {"block_size": CHUNK},
    "lora": {"enable_lora": True},
    "lora-ragged": {"enable_lora": True},
    "shared-kv": TRITON,
    "assistant": TRITON,
    "one-launch": TRITON,
    "gemma3-images": IMAGES_ONLY,
    "gemma4-images": IMAGES_ONLY | TRITON,
    "gemma4-shared-images": IMAGES_ONLY | TRITON,
}
SETUPS = {
    "best-first": ("dense", "dflash", {"tree": "best-first", "nodes": 255}, DECODE_GRAPHS),
    "star": ("dense", "standalone", {"tree": "star", "scores": "drafter"}, {}),
    "windows": ("windowed", "standalone", {"tree": "star", "nodes": 255}, {"depth": 2}),
    "triton": ("dense", "standalone", {"tree": "star"}, TRITON),
    "auto": ("dense", "standalone", {"tree": "best-first"}, DECODE_GRAPHS),
    "ragged": ("dense", "dflash", RAGGED, {"max_num_seqs": 80}),
    "drafter-window": ("dense", "dflash", RAGGED, {}),
    "compiled-dflash": ("dense", "dflash", RAGGED, COMPILED),
    "branches": ("dense", "standalone", {"tree": "branches", "width": 8}, {}),
    "eagle-2": ("dense", "eagle3", BEST_FIRST | {"width": 4}, {}),
    "assistant": ("assisted", "assistant", BEST_FIRST, {}),
    "one-launch": ("assisted", "assistant", ONE_LAUNCH, {}),
    "hopper": ("heads_of_128", None, BEST_FIRST, DECODE_GRAPHS),
    "lookup": ("dense", None, RAGGED, {}),
    "dflash2": ("dense", "dflash2", BEST_FIRST, {}),
    "dspark": ("dense", "dspark", RAGGED, {"depth": None}),
    "dspark-pruned": ("dense", "pruned_dspark", BEST_FIRST, {"depth": None}),
    "dspine": ("dense", "dspine", BEST_FIRST, {"depth": None} | COMPILED),
    "eagle1": ("dense", "eagle1", {"tree": "best-first"}, {}),
    "gemma3-images": ("gemma3", "for_gemmas", BEST_FIRST, DECODE_GRAPHS),
    "gemma4-images": ("gemma4", "gemma4_dspark", BEST_FIRST, {"depth": None} | DECODE_GRAPHS),
    "gemma4-shared-images": ("gemma4", "for_gemmas", RAGGED, COMPILED),
    "offloading": ("dense", "dflash", {"tree": "best-first"}, ANSWERS_TOO),
    "eagle3": ("dense", "eagle3", RAGGED, {}),
    "mtp": ("dense_with_mtp", "dense_with_mtp", {"tree": "star", "nodes": 255}, {}),
    "mtp-layers": ("three_layer_mtp", "three_layer_mtp", BEST_FIRST, {"depth": 3}),
    "shared-kv": ("shared_kv", "standalone", BEST_FIRST, {}),
    "sinks": ("sinks", "standalone", BEST_FIRST, {}),
    "m-rope": ("mrope", "standalone", BEST_FIRST, {}),
    "fp8": ("dense", "standalone", BEST_FIRST, {}),
    # On Hopper, vLLM gives an fp8 cache to FlashAttention 4 if the heads are this wide.
    "fp8-ragged": ("heads_of_128", None, RAGGED, {}),
    "fp8-wide": ("heads_of_128", "heads_of_128", BEST_FIRST, DECODE_GRAPHS),
    "int8": ("dense", None, RAGGED, {}),
    "flashinfer": ("heads_of_128", None, RAGGED, COMPILED),
    "flashinfer-fp8": ("heads_of_128", "heads_of_128", BEST_FIRST, COMPILED),
    "flashinfer-fp8-e5m2": ("heads_of_128", None, RAGGED, COMPILED),
    "fp8-per-token": ("dense", None, RAGGED, {}),
    "float16": ("dense", "bfloat16_dflash", RAGGED, {}),
    "lora": ("dense", "standalone", BEST_FIRST, {}),
    "lora-ragged": ("dense", "standalone", RAGGED, {}),
    "compiled": ("dense", "standalone", RAGGED, COMPILED),
    "delta-mtp": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", BEST_FIRST, DECODE_GRAPHS),
    "delta-auto": ("qwen3_next_unrouted", "dflash", {"tree": "best-first"}, DECODE_GRAPHS),
    "delta-ragged": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", RAGGED, COMPILED),
    "mamba-ragged": ("nemotron_h", "standalone", RAGGED, DECODE_GRAPHS),
    "latent-ragged": ("latent_with_mtp", "latent_with_mtp", RAGGED, DECODE_GRAPHS),
    "sparse-ragged": ("sparse_with_mtp", "sparse_with_mtp", RAGGED, DECODE_GRAPHS),
    "hopper-ragged": ("heads_of_128", None, RAGGED, DECODE_GRAPHS),
    "delta-compiled": ("qwen3_5_with_mtp", "dflash", BEST_FIRST, COMPILED),
    "delta-next": ("qwen3_next_unrouted", "dflash", BEST_FIRST, COMPILED),
    "mamba": ("nemotron_h", "standalone", BEST_FIRST | {"nodes": 63}, DECODE_GRAPHS),
    "latent": ("latent_with_mtp", "latent_with_mtp", {"tree": "best-first"}, DECODE_GRAPHS),
    "latent-triton": ("latent_with_mtp", "latent_with_mtp", {"tree": "star"}, DECODE_GRAPHS),
    "latent-fp8": ("latent_with_mtp", "latent_with_mtp", {"tree": "star"}, DECODE_GRAPHS),
    "latent-shared": ("latent_with_mtp", "latent_with_mtp", RAGGED, COMPILED),
    "sparse": ("sparse_with_mtp", "sparse_with_mtp", {"tree": "star"}, DECODE_GRAPHS),
    "sparse-fp8": ("sparse_with_mtp", "sparse_with_mtp", {"tree": "star"}, DECODE_GRAPHS),
    "chunked": ("llama4", "standalone", BEST_FIRST, COMPILED),
    "narrow-values": ("mimo", "standalone", RAGGED, {}),
    "kda": ("kimi_linear", None, RAGGED, DECODE_GRAPHS),
    "kda-bounded": ("kimi_k3", None, RAGGED, DECODE_GRAPHS),
    "delta-shared": ("qwen3_5_with_mtp", "dflash", RAGGED, {}),
    "mamba-shared": ("nemotron_h", "standalone", RAGGED, {}),
    "convolution-shared": ("lfm2", "standalone", RAGGED, {}),
    "convolution": ("lfm2", "standalone", BEST_FIRST | {"nodes": 63}, DECODE_GRAPHS),
}


def seeded(**others):
    return [
        SamplingParams(seed=seed, max_tokens=6, top_p=0.95, ignore_eos=True, **others)
        for seed in range(len(SHORT))
    ]


@pytest.mark.parametrize("setup", SETUPS)
def test_output_differs_from_no_speculation_only_at_near_ties(models, device, setup):
    target, drafter, settings, arguments = SETUPS[setup]
    target, both = getattr(models, target), BOTH.get(setup, {})
    adapter = {"lora_request": LoRARequest("adapter", 1, models.lora)} if "lora" in setup else {}
    penalised = greedy(24, logprobs=10, presence_penalty=0.01)
    prompts = PROMPTS + (image_prompts(target) if setup.endswith("images") else [])
    params = [greedy(24, logprobs=10)] * (len(prompts) - 1) + [penalised]

    # These have no drafter. Among three tokens, the lookup's guesses differ and are often right.
    few = {"allowed_token_ids": [5, 6, 7]} if setup.startswith("kda") else {}

    def generate(started, sampled):
        return started.generate(prompts, params, **adapter), started.generate(SHORT, sampled)

    with engine(target, enforce_eager=True, max_logprobs=-1, **both) as plain:
        reference, seeded_reference = generate(plain, seeded(**few, **ALL_LOGPROBS))
    arguments = arguments | both | {"target": target, "max_num_batched_tokens": 512}
    window = {"drafter_window": 64} if setup == "drafter-window" else {}
    with engine_with(models, drafter, settings | window, **arguments) as tree:
        # Left to itself, `--nodes auto` finds that no tree pays on so small a target.
        is_latent = setup.startswith(("latent", "sparse", "kda"))  # these have at most 15 nodes
        tree.llm.collective_rpc("choose_nodes", args=(7 if is_latent else 15,))
        run, seeded_run = generate(tree, seeded(**few))
        if setup == "float16":
            assert tree.llm.collective_rpc("drafter_dtype") == ["torch.bfloat16"]
        # Two trees of 255 nodes may not fit a step, and a tree that is cut to fit has no graph.
        alone = tree.generate(SHORT[:1], greedy(8))
        assert set(tree.llm.collective_rpc("captured_stages")[0]) >= {"commit", "build"}

    gaps = first_difference_gaps(run, reference)
    sampled_gaps = seeded_gaps(seeded_run, seeded_reference, SHORT, seeded(**few), device)
    print(f"FIGURE {setup}: greedy gaps {gaps}, seeded gaps {sampled_gaps}")
    # fp8 keeps three bits, so a key that rounds the other way moves by up to an eighth.
    tolerance = NEAR_TIE * (3 if "fp8" in setup else 1) * (2 if "e5m2" in setup else 1)  # keeps two
    if setup.startswith("sparse"):  # rounding also decides which tokens an indexer selects
        outputs = (run.outputs + seeded_run.outputs, reference.outputs + seeded_reference.outputs)
        cases = [*zip(prompts + SHORT, params + seeded(), *outputs, strict=True)]
        precise = Precise(target, device)
        for selects in (False, True):  # an indexer's fp8 keys make for much larger errors
            alike = [c for c in cases if (len(c[0]["prompt_token_ids"]) > SELECTED) == selects]
            assert_as_exact_as_stock(precise, alike)
    else:
        assert all(gap <= tolerance for gap in gaps + sampled_gaps)
    paths = ["side_branches", "mixed_steps", "graph_replays"]
    paths += ["ragged_replays"] if settings is RAGGED else []
    is_shared = arguments.get("compilation_config") != DECODE_GRAPHS["compilation_config"]
    if setup.startswith(("chunked", "flashinfer")):  # vLLM verifies these only in pieces of graphs
        paths, is_shared = paths[:2], False
    for name in paths + (["mixed_replays"] if is_shared else []):
        assert sum(each.counts[name] for each in (run, seeded_run, alone)) > 0, name
    if drafter == "assistant":  # large batches take the loop
        assert min(seeded_run.counts["draft_paths"].values()) > 0
    if setup == "hopper" and torch.cuda.get_device_capability() == (9, 0):
        assert run.counts["hopper_launches"] + seeded_run.counts["hopper_launches"] > 0
    assert seeded_run.counts["compiled_after_boot"] == []


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("dense", "dflash"),
        ("qwen3_5_with_mtp", "qwen3_5_with_mtp"),
        ("nemotron_h", None),
        ("latent_with_mtp", "latent_with_mtp"),
    ],
)
def test_one_path_of_any_length_differs_only_at_near_ties(models, device, target, drafter):
    target, params = getattr(models, target), greedy(24, logprobs=10)
    with engine(target, enforce_eager=True, max_logprobs=-1) as plain:
        reference = plain.generate(PROMPTS, params)
        seeded_reference = plain.generate(SHORT, seeded(**ALL_LOGPROBS))
    settings = {"tree": "path", "max_nodes": 7}
    with engine_with(models, drafter, settings, 3, target, **DECODE_GRAPHS) as path:
        for nodes in (7, 1, 0):
            path.llm.collective_rpc("choose_nodes", args=(nodes,))
            # A random head's greedy drafts are seldom right. With the target's noise more are.
            run, sampled = path.generate(PROMPTS, params), path.generate(SHORT, seeded())
            gaps = seeded_gaps(sampled, seeded_reference, SHORT, seeded(), device)
            assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, reference) + gaps)
            assert run.counts["graph_replays"] > 0 == run.counts["side_branches"]
            accepted = run.counts["accepted_tokens"] + sampled.counts["accepted_tokens"]
            assert (accepted > 0) == (nodes > 0)
            if drafter != "qwen3_5_with_mtp":  # which accepted no greedy draft on an H100
                assert (run.counts["accepted_tokens"] > 0) == (nodes > 0)
            assert run.counts["compiled_after_boot"] == []
        assert "inputs" in path.llm.collective_rpc("captured_stages")[0]


@pytest.mark.parametrize("drafter", ["dflash", "eagle3", "ngram"])
def test_one_path_takes_prefills_in_whole_graphs_by_default(models, drafter):
    prompts, params = PROMPTS + SHORT, greedy(24, logprobs=8)
    with engine(models.dense, enforce_eager=True) as plain:
        reference = plain.generate(prompts, params)
    options = COMPILED | {"max_num_batched_tokens": 512}
    if drafter == "ngram":
        drafter, options = None, options | {"speculative_config": NGRAM}
    with engine_with(models, drafter, {"tree": "path", "max_nodes": 3}, 3, **options) as path:
        for nodes in (3, 0, 1):
            path.llm.reset_prefix_cache()
            path.llm.collective_rpc("choose_nodes", args=(nodes,))
            run = path.generate(prompts, params)
            assert max(first_difference_gaps(run, reference), default=0) <= NEAR_TIE
            assert run.counts["mixed_replays"] == run.counts["mixed_steps"]
            assert (run.counts["mixed_replays"] > 0) == (nodes > 0)


@pytest.mark.parametrize("drafter", ["dflash", "standalone", None])
def test_remembered_answers_take_fewer_steps_and_differ_only_at_near_ties(models, drafter):
    params, settings = greedy(48, logprobs=10), {"tree": "best-first", "nodes": 63}
    with engine(models.dense, enforce_eager=True) as plain:
        reference = plain.generate(PROMPTS, params)
    with engine_with(models, drafter, settings | {"memory": 100_000}) as tree:
        first, again = tree.generate(PROMPTS, params), tree.generate(PROMPTS, params)
        other = tree.generate([each | {"cache_salt": "other"} for each in PROMPTS], params)

    lengths = [run.tokens_per_step for run in (first, again, other)]
    print(f"FIGURE memory, {drafter}: first, again and with another salt {lengths}")
    assert all(gap <= NEAR_TIE for gap in first_difference_gaps(again, reference))
    assert again.tokens_per_step > 1.2 * max(first.tokens_per_step, other.tokens_per_step)
    assert again.counts["graph_replays"] > 0 and other.counts["compiled_after_boot"] == []


@pytest.mark.parametrize(
    ("backend", "is_async"),
    [("xgrammar", True), ("xgrammar", False), ("guidance", True), ("outlines", True)],
)
def test_constrained_requests_differ_only_at_near_ties(models, backend, is_async):
    def bound(grammar):
        return {"structured_outputs": StructuredOutputsParams(**grammar)}

    a, g, budget = 1, 7, {"thinking_token_budget": 3}  # reasoning starts with a, and ends with g
    cases = [(g, bound(grammar)) for grammar in grammars(backend)]
    cases += [(a, budget), (a, budget | bound(WITHOUT_A)), (g, {"bad_words": ["ab", "b"]}), (g, {})]
    cases *= 4
    prompts = random_prompts(*range(2, 2 + len(cases)))
    for prompt, (last, _) in zip(prompts, cases, strict=True):
        prompt["prompt_token_ids"].append(last)

    def generate(started, chosen):
        params = [SamplingParams(temperature=0, logprobs=8, **each) for _, each in cases]
        return started.generate(prompts[chosen], [each.clone() for each in params[chosen]])

    both, everything = constrained(models, backend), slice(None)
    with engine(models.dense, enforce_eager=True, **both) as plain:
        reference = generate(plain, everything)
    settings = RAGGED | {"memory": 4096 if is_async else 0}
    with engine_with(models, "standalone", settings, async_scheduling=is_async, **both) as tree:
        tree.llm.collective_rpc("choose_nodes", args=(31,))
        run = generate(tree, everything)
        regexes = generate(tree, slice(0, None, len(cases) // 4))

    assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, reference))
    assert {output.finish_reason for output in run.outputs} <= {"stop", "length"}
    assert regexes.counts["side_branches"] > 0 and regexes.counts["graph_replays"] > 0
    assert regexes.counts["compiled_after_boot"] == []
