"""Side branches through GLM-5.3-Flash's layers at their real shapes, in bfloat16.

A sparse backend that drops or repeats a key still gives one answer every time. So the logprobs are
compared with a prefill's, which must differ from a tree's no more than from a plain step's.
"""

import statistics

import pytest
from vllm import SamplingParams

from scripts.lib.shapes import GLM_5_3_FLASH_RANK
from tests.engines import DECODE_GRAPHS, random_prompts
from tests.sparse_engines import NO_WARM_UP, sparse_engine

pytestmark = pytest.mark.gpu

# In a short context every key counts. In one of over 2,048 tokens the indexer selects.
SHORT, LONG = random_prompts(2, 3, 5, 9, 17, 30), random_prompts(2040, 2101, 2302, 2503)
# Among three tokens, the lookup's guesses differ and are often right.
FEW = {"allowed_token_ids": [5, 6, 7], "max_tokens": 48, "logprobs": 0, "ignore_eos": True}
# Every token takes every expert, since rounding could pick another.
TEXT = GLM_5_3_FLASH_RANK["text_config"] | {"n_routed_experts": 8, "num_experts_per_tok": 8}
CONFIG = GLM_5_3_FLASH_RANK | {"text_config": TEXT}
SIZES = {"max_num_seqs": 4, "max_model_len": 3000, "max_num_batched_tokens": 256}
ALL_THREE = {"tree": "auto", "trunc": 0.01, "stable_topk": True}
GAIN = 16  # with which FLASHINFER_MLA_SPARSE_SM90 has four times the error of a plain step
SETUPS = {
    "lookup": {"settings": {"tree": "auto"}} | DECODE_GRAPHS,
    "all-three": {"settings": ALL_THREE, "drafts": True, "compilation_config": {}},
    "fp8": {"settings": {"tree": "auto"}} | DECODE_GRAPHS,
}


def answers(started, prompts):
    return started.generate(prompts, [SamplingParams(seed=n, **FEW) for n in range(len(prompts))])


def mean_error(plain, prompts, run):
    """A prefill of the run's own tokens gives the logprobs that it should have had."""
    errors = []
    for prompt, output in zip(prompts, run.outputs, strict=True):
        whole = {"prompt_token_ids": [*prompt["prompt_token_ids"], *output.token_ids]}
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = plain.llm.generate([whole], params, use_tqdm=False)
        expected = result.prompt_logprobs[-len(output.token_ids) :]
        for token, own, other in zip(output.token_ids, output.logprobs, expected, strict=True):
            errors.append(abs(own[token].logprob - other[token].logprob))
    return statistics.mean(errors)


@pytest.mark.parametrize("setup", SETUPS)
def test_unequal_trees_are_as_exact_as_plain_steps(tmp_path, setup):
    both = NO_WARM_UP | SIZES | {"kv_cache_dtype": "fp8_ds_mla" if setup == "fp8" else "auto"}
    with sparse_engine(tmp_path, CONFIG, **SETUPS[setup], **both) as tree:
        tree.llm.collective_rpc("amplify_latent_attention", args=(GAIN,))
        tree.llm.collective_rpc("choose_nodes", args=(7,))
        runs = [(prompts, answers(tree, prompts)) for prompts in (SHORT, LONG)]
    with sparse_engine(tmp_path, CONFIG, enforce_eager=True, **both) as plain:
        plain.llm.collective_rpc("amplify_latent_attention", args=(GAIN,))
        errors = [
            [mean_error(plain, prompts, each) for each in (run, answers(plain, prompts))]
            for prompts, run in runs
        ]
    print(f"FIGURE {setup}: mean errors of trees and of plain steps, short and long: {errors}")
    assert all(own <= 1.25 * stock for own, stock in errors)
    assert all(run.counts["side_branches"] > 10 for _, run in runs)
    assert sum(run.counts["ragged_replays"] for _, run in runs) > 0
