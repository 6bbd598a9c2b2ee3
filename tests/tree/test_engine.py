"""With trees, the engine generates what it does with no speculation. Exact, in float32."""

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import assert_same_logprobs, engine, greedy, random_prompts
from tests.tree.traffic import THINKING, Request, serve

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 30, 1)
DEPTH = 4


@pytest.fixture(scope="module")
def plain(models):
    with engine(models.dense, **THINKING) as started:
        yield started


@pytest.fixture(scope="module", params=["best-first", "star"])
def tree(request, models):
    drafter = {"best-first": models.dflash, "star": models.standalone}[request.param]
    settings = {"tree": request.param, "nodes": 15}
    arguments = THINKING | {"max_num_batched_tokens": 64}
    with engine(models.dense, drafter, DEPTH, settings, **arguments) as started:
        yield started


def sampled(seed, tokens=12, **others):
    return SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True, **others)


def test_greedy_tokens_and_logprobs_are_unchanged_on_side_branches(tree, plain):
    params = greedy(16, logprobs=3)
    run = tree.generate(PROMPTS, params)
    assert_same_logprobs(run, plain.generate(PROMPTS, params))
    assert run.counts["side_branches"] >= 3
    assert run.drafts_per_step == 15


def test_seeded_sampling_is_unchanged(tree, plain):
    params = [
        sampled(1),
        sampled(2, temperature=0.6, min_p=0.1, logit_bias={3: 1.5}),
        sampled(3, tokens=6, temperature=1.4, top_k=5, top_p=0.9),
    ]
    run = tree.generate(PROMPTS, params)
    assert run.tokens == plain.generate(PROMPTS, params).tokens
    assert run.counts["side_branches"] >= 3


def test_trees_share_steps_with_chunked_prefills(tree, plain):
    prompts = random_prompts(2, 150, 16, 40, seed=1)
    params = [greedy(12), sampled(4, tokens=4), greedy(4), greedy(4)]
    run = tree.generate(prompts, params)
    assert run.tokens == plain.generate(prompts, params).tokens
    assert run.counts["mixed_steps"] >= 3


def test_stops_and_min_tokens_count_along_the_path(tree, plain):
    first = plain.generate(PROMPTS, greedy(3)).tokens
    params = [
        SamplingParams(temperature=0, max_tokens=12, min_tokens=5, stop_token_ids=[tokens[2]])
        for tokens in first
    ]
    assert tree.generate(PROMPTS, params).tokens == plain.generate(PROMPTS, params).tokens


@pytest.mark.parametrize(
    ("reason", "feature"),
    [
        ("thinking_budget", {"thinking_token_budget": 2}),
        ("bad_words", {"bad_words": ["ab", "cc", "dg"]}),
        (
            "structured_output",
            {"structured_outputs": StructuredOutputsParams(regex="([ab][c-g])+")},
        ),
    ],
)
def test_requests_that_read_their_history_get_a_counted_chain(tree, plain, reason, feature):
    def fallbacks():
        return REGISTRY.get_sample_value("graft:chain_fallbacks_total", {"reason": reason}) or 0

    before, params = fallbacks(), sampled(5, temperature=0.5, **feature)
    run = tree.generate(PROMPTS[:1], params)
    assert run.tokens == plain.generate(PROMPTS[:1], params).tokens
    assert (run.drafts_per_step, run.counts["side_branches"]) == (DEPTH, 0)
    assert fallbacks() == before + 1


def test_penalties_get_a_tree_and_count_each_nodes_own_path(tree, plain):
    params = [
        greedy(16, repetition_penalty=1.4),
        greedy(16, presence_penalty=0.7, frequency_penalty=0.3),
        sampled(6, repetition_penalty=1.2, frequency_penalty=-0.2),
    ]
    run = tree.generate(PROMPTS, params)
    assert run.tokens == plain.generate(PROMPTS, params).tokens
    assert (run.drafts_per_step, run.counts["side_branches"] >= 3) == (15, True)


def test_a_chain_and_a_tree_share_a_batch(tree, plain):
    params = [greedy(10, bad_words=["ab"]), greedy(10)]
    run = tree.generate(PROMPTS[:2], params)
    assert run.tokens == plain.generate(PROMPTS[:2], params).tokens
    assert DEPTH < run.drafts_per_step < 15


def test_a_cached_prompt_padded_with_placeholders_is_unchanged(tree, plain):
    prompts = random_prompts(33, seed=2)  # two whole blocks, and one token to compute
    expected = plain.generate(prompts, greedy(6)).tokens
    assert [tree.generate(prompts, greedy(6)).tokens for _ in range(2)] == [expected, expected]


def test_a_one_token_prompt_that_joins_a_running_batch_has_no_prompt_logprobs(tree, plain):
    options = {"temperature": 0, "max_tokens": 12}
    requests = [Request([1, 2], options), Request([3], options | {"prompt_logprobs": 1}, delay=2)]
    assert serve(tree.llm.llm_engine, requests) == serve(plain.llm.llm_engine, requests)


def test_the_last_tokens_before_max_model_len_are_unchanged(tree, plain):
    prompts = random_prompts(500, seed=3)
    run = tree.generate(prompts, greedy(None))
    assert run.tokens == plain.generate(prompts, greedy(None)).tokens
    assert len(run.tokens[0]) == 12
