"""Trees on Llama 4's chunked attention and MiMo's narrow values. Exact, in float32."""

import pytest
from vllm import SamplingParams

from tests.engines import greedy, random_prompts, thorough
from tests.family_models import CHUNK
from tests.tree.unchanged import BEST_FIRST, assert_greedy_in_transformers, run_unchanged

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(CHUNK - 4, 2 * CHUNK - 2, 3 * CHUNK + 9)
SMALL_BLOCKS = {"block_size": CHUNK}


@pytest.mark.parametrize("family", ["llama4", "mimo"])
def test_the_tokens_are_those_without_speculation_and_in_transformers(models, family):
    target = getattr(models, family)
    run = run_unchanged(target, models.standalone, BEST_FIRST, 20, PROMPTS, SMALL_BLOCKS)
    # Transformers reads MiMo's window as one token more than vLLM does.
    options = {"sliding_window": 5} if family == "mimo" else {}
    assert_greedy_in_transformers(target, run, PROMPTS, **options)


@pytest.mark.parametrize("family", ["llama4", thorough("mimo")])
def test_seeded_trees_of_unequal_sizes_run_beside_a_prefill(models, family):
    seeded = SamplingParams(seed=1, max_tokens=20, logprobs=2, ignore_eos=True)
    run = run_unchanged(
        *(getattr(models, family), models.standalone, {"tree": "best-first", "max_nodes": 15}),
        prompts=[*PROMPTS[:2], *random_prompts(150)],
        both=SMALL_BLOCKS,
        params=[seeded, greedy(20, logprobs=2), seeded],
        max_num_batched_tokens=64,
    )
    assert run.counts["mixed_steps"] > 0
