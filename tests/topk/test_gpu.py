"""Identical requests to a sparse-attention model with random weights."""

import pytest
from vllm.platforms import current_platform

from scripts.lib.default_configs import family_config
from scripts.lib.shapes import (
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    GLM_5_3_FLASH_RANK,
    SPARSE_MLA,
)
from tests.engines import DECODE_GRAPHS, greedy
from tests.sparse_engines import NO_WARM_UP, TRITON_MOE, sparse_engine

pytestmark = pytest.mark.gpu

each_family = pytest.mark.parametrize(
    ("config", "kernels"),
    [(SPARSE_MLA | {"num_nextn_predict_layers": 1}, {}), (GLM_5_3_FLASH_RANK, NO_WARM_UP)],
    ids=["deepseek-v3.2", "glm-5.3-flash"],
)


def prompt_of(context):
    return {"prompt_token_ids": [i * 7919 % 32000 for i in range(context)]}


def twenty_answers(started, context):
    """The distinct answers to one request, with their logprobs, and the last run."""
    runs = [started.generate([prompt_of(context)], greedy(32, logprobs=5)) for _ in range(20)]
    answers = {repr((run.tokens, run.outputs[0].logprobs)) for run in runs}
    print(f"FIGURE context={context}: {len(answers)} answers")
    return answers, runs[-1]


@pytest.mark.parametrize(
    ("stable", "eager"),
    [(True, True), (True, False), (False, False)],
    ids=["eager", "graphs", "feature-off"],
)
@each_family
def test_twenty_runs_are_bit_identical_with_the_feature_and_only_with_it(
    tmp_path, stable, eager, config, kernels
):
    with sparse_engine(
        tmp_path,
        config,
        settings={"stable_topk": stable},
        enforce_eager=eager,
        max_model_len=33000,
        max_num_batched_tokens=4096,
        **kernels,
    ) as sparse:
        for context in (6000, 32000):
            answers, last = twenty_answers(sparse, context)
            assert "nan" not in next(iter(answers))
            assert (len(answers) == 1) == stable
            assert (last.counts["graph_replays"] == 0) == eager


@each_family
def test_twenty_runs_give_one_output_with_trees_and_truncation_too(tmp_path, config, kernels):
    settings = {"tree": "star", "nodes": 15, "scores": "drafter", "trunc": 0, "live": 11}
    with sparse_engine(
        tmp_path,
        config,
        drafts=True,
        settings=settings | {"stable_topk": True},
        max_model_len=7000,
        **DECODE_GRAPHS,
        **kernels,
    ) as sparse:
        (answer,), last = twenty_answers(sparse, 6000)
    assert "nan" not in answer and last.counts["graph_replays"] > 0
    assert any(map(any, last.counts["dead_rows"]))


def unquantized(config):
    """The selection is the same in bfloat16, and the experts can then run in Triton."""
    return {name: each for name, each in config.items() if name != "quantization_config"}


def qwen():
    smaller = {"vocab_size": 32000, "num_experts": 16, "max_position_embeddings": 65536}
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 2}
    return family_config("Qwen4ExpForCausalLM") | smaller | kinds


def minimax():
    config = family_config("MiniMaxM3SparseForConditionalGeneration")
    config["text_config"] |= {"vocab_size": 32000, "bos_token_id": 0, "eos_token_id": 1}
    config["text_config"] |= {"num_local_experts": 8, "intermediate_size": 512}
    config["text_config"]["layer_types"][1:] = ["minimax_m3_sparse"] * 3
    return config


@pytest.mark.parametrize(
    ("config", "kernels"),
    [
        pytest.param(lambda: unquantized(DEEPSEEK_V4), NO_WARM_UP, id="deepseek-v4.0"),
        pytest.param(lambda: unquantized(DEEPSEEK_V41), NO_WARM_UP, id="deepseek-v4.1"),
        pytest.param(qwen, TRITON_MOE, id="qwen3.8"),
        pytest.param(minimax, TRITON_MOE, id="minimax-m3"),
    ],
)
def test_twenty_runs_are_bit_identical_in_the_other_families(tmp_path, config, kernels):
    with sparse_engine(
        tmp_path,
        config(),
        settings={"stable_topk": True},
        max_model_len=21000,
        max_num_batched_tokens=4096,
        **kernels,
    ) as sparse:
        for context in (20000, 6000):  # V4.1 also selects blocks of candidates past 16,384
            answers, last = twenty_answers(sparse, context)
            assert len(answers) == 1 and "nan" not in answers.pop()
            assert last.counts["graph_replays"] > 0
        sparse.llm.collective_rpc("watch_selections")
        sparse.generate([prompt_of(6000)], greedy(1))
        # Before Blackwell, MiniMax-M3 has a selector in Triton, which graft leaves: it has no race.
        is_replaced = config is not minimax or current_platform.has_device_capability(100)
        assert (sparse.llm.collective_rpc("selections") > [0]) == is_replaced
