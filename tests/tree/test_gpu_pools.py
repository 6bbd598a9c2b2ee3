"""Side branches through GLM-5.3-Flash's layers at their real shapes, in bfloat16.

A sparse backend that drops or repeats a key still gives one answer every time. So the logprobs are
compared with a prefill's, which must differ from a tree's no more than from a plain step's.
"""

import statistics

import pytest
from vllm import SamplingParams

from scripts.lib.shapes import GLM_5_3_FLASH_RANK, write_config
from tests.engines import engine, random_prompts

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(2, 3, 5, 9, 17, 30)  # in a short context every key counts
# Among three tokens, the lookup's guesses differ and are often right.
FEW = {"allowed_token_ids": [5, 6, 7], "max_tokens": 32, "logprobs": 0, "ignore_eos": True}
PARAMS = [SamplingParams(seed=seed, **FEW) for seed in range(len(PROMPTS))]
OPTIONS = {"language_model_only": True, "load_format": "dummy", "skip_tokenizer_init": True}
OPTIONS |= {"enable_prefix_caching": False, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 30}


def mean_error(plain, run):
    """A prefill of the run's own tokens gives the logprobs that it should have had."""
    errors = []
    for prompt, output in zip(PROMPTS, run.outputs, strict=True):
        whole = {"prompt_token_ids": [*prompt["prompt_token_ids"], *output.token_ids]}
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = plain.llm.generate([whole], params, use_tqdm=False)
        expected = result.prompt_logprobs[-len(output.token_ids) :]
        for token, own, other in zip(output.token_ids, output.logprobs, expected, strict=True):
            errors.append(abs(own[token].logprob - other[token].logprob))
    return statistics.mean(errors)


def test_unequal_trees_are_as_exact_as_plain_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DEEP_GEMM_WARMUP", "skip")
    # Every token takes every expert, since rounding could pick another.
    text = GLM_5_3_FLASH_RANK["text_config"] | {"n_routed_experts": 8, "num_experts_per_tok": 8}
    model = write_config(tmp_path, GLM_5_3_FLASH_RANK | {"text_config": text})
    graphs = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    with engine(model, settings={"tree": "best-first"}, **OPTIONS, **graphs) as tree:
        tree.llm.collective_rpc("spread_weights")
        tree.llm.collective_rpc("choose_nodes", args=(7,))
        run = tree.generate(PROMPTS, PARAMS)
    with engine(model, enforce_eager=True, **OPTIONS) as plain:
        plain.llm.collective_rpc("spread_weights")
        own, stock = mean_error(plain, run), mean_error(plain, plain.generate(PROMPTS, PARAMS))
    print(f"FIGURE mean errors: trees {own}, plain steps {stock}")
    assert run.counts["side_branches"] > 10 and run.counts["ragged_replays"] > 0
    assert own <= 1.25 * stock
