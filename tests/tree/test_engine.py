"""With trees, the engine generates what it does with no speculation. Exact, in float32."""

import math
import re
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams as Grammar

from tests.engines import assert_same_logprobs, engine, greedy, random_prompts, runner_of
from tests.probe import trees_of
from tests.tree.traffic import ENDLESS, Request, constrained, grammars, serve

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 30, 1)
DEPTH = 4
END, A, G = 0, 1, 7  # reasoning starts with a, and ends with g


@pytest.fixture(scope="module")
def plain(models):
    with engine(models.dense, **constrained(models)) as started:
        yield started


@pytest.fixture(scope="module", params=["best-first", "star"])
def tree(request, models):
    drafter = {"best-first": models.dflash, "star": models.standalone}[request.param]
    settings = {"tree": request.param, "nodes": 15}
    arguments = constrained(models) | {"max_num_batched_tokens": 64}
    arguments["async_scheduling"] = request.param == "best-first"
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


def test_logits_that_are_processed_a_few_rows_at_a_time_give_the_same(tree, plain, monkeypatch):
    runner = tree.llm.llm_engine.model_executor.driver_worker.model_runner
    monkeypatch.setattr(runner.rejection_sampler, "most_rows", 32)
    verify = mock.Mock(wraps=runner.rejection_sampler._verify)
    monkeypatch.setattr(runner.rejection_sampler, "_verify", verify)
    params = [sampled(seed, tokens=6, logprobs=2, presence_penalty=0.5) for seed in range(3)]
    assert_same_logprobs(tree.generate(PROMPTS, params), plain.generate(PROMPTS, params))
    assert [len(call.args[0]) for call in verify.call_args_list[:2]] == [32, 16]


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


def ending_with(token):
    return [{"prompt_token_ids": [*each["prompt_token_ids"], token]} for each in PROMPTS]


def allowance_of(tree):
    scheduler = tree.llm.llm_engine.engine_core.engine_core.scheduler
    return scheduler.structured_output_manager.allowance


def unchanged_on_a_whole_tree(tree, plain, prompts, params):
    run = tree.generate(prompts, params)
    assert_same_logprobs(run, plain.generate(prompts, params))
    assert (run.drafts_per_step, run.counts["side_branches"] >= 2) == (15, True)
    return run


def test_bad_words_follow_each_nodes_own_path(tree, plain):
    words = ["ab", "{{", "}g", ':"', "bgb", "g{a", '""']
    params = [greedy(12, bad_words=words, logprobs=1), sampled(5, bad_words=words, logprobs=1)]
    run = unchanged_on_a_whole_tree(tree, plain, PROMPTS[:2], params)
    assert not [word for word in words for output in run.outputs if word in output.text]


def test_a_thinking_budget_is_spent_along_each_nodes_own_path(tree, plain):
    params = [sampled(n, thinking_token_budget=n, logit_bias={A: 2}, logprobs=1) for n in (1, 3)]
    run = unchanged_on_a_whole_tree(tree, plain, ending_with(A)[:2], params)
    assert not re.search("a[^ag]{2}", run.outputs[0].text)


def test_each_kind_of_grammar_gets_a_tree(tree, plain):
    params = [
        SamplingParams(seed=seed, max_tokens=14, logprobs=1, structured_outputs=Grammar(**kind))
        for seed, kind in enumerate(grammars("xgrammar"))
    ]
    run = unchanged_on_a_whole_tree(tree, plain, (2 * ending_with(G))[: len(params)], params)
    assert "stop" in {output.finish_reason for output in run.outputs}


def test_grammars_that_force_text_without_end_get_their_answers(tree, plain):
    params = [greedy(10, logprobs=1, structured_outputs=Grammar(**kind)) for kind in ENDLESS]
    prompts = ending_with(G)
    assert_same_logprobs(tree.generate(prompts, params), plain.generate(prompts, params))


def test_a_grammar_starts_and_ends_inside_one_tree(tree, plain, monkeypatch):
    """The answer comes whole, behind a sibling that the grammar forbids and one that it allows."""
    builder = trees_of(runner_of(tree)).step.builder

    def answer_behind_siblings(batch, *others):
        idx_mapping = batch.idx_mapping
        builder.trees.parents[idx_mapping, :7] = torch.tensor([0, 0, 1, 1, 1, 4, 5]).int()
        drafts = idx_mapping.new_full((len(idx_mapping), 15), -1)
        drafts[:, :6] = torch.tensor([G, A, 4, 3, 2, END])
        return drafts

    monkeypatch.setattr(builder, "build", answer_behind_siblings)
    monkeypatch.setattr(allowance_of(tree), "seconds", lambda: math.inf)
    options = {"temperature": 0, "thinking_token_budget": 1, "logit_bias": {2: 40, 3: 20}}
    params = SamplingParams(structured_outputs=Grammar(regex="[{}]b"), **options)
    run = tree.generate(ending_with(A)[:1], params)
    assert run.tokens == plain.generate(ending_with(A)[:1], params).tokens == [[2, G, 3, 2, END]]
    assert (run.counts["drafts"], run.counts["accepted_tokens"]) == (1, 3)


def test_a_grammar_that_runs_out_of_time_loses_only_its_own_drafts(tree, plain, monkeypatch):
    monkeypatch.setattr(allowance_of(tree), "seconds", lambda: 1e-12)
    bound = greedy(6, structured_outputs=Grammar(regex="([ab{][}:g])+"))
    prompts, params = ending_with(G)[:2], [bound, greedy(10)]
    run = tree.generate(prompts, params)
    assert run.tokens == plain.generate(prompts, params).tokens
    assert run.counts["accepted_tokens"] > 0
    assert tree.generate(prompts[:1], bound).counts["accepted_tokens"] == 0
    assert allowance_of(tree).ends  # it sees the steps


def test_text_that_the_grammar_forces_is_drafted_though_no_drafter_expects_it(
    tree, plain, monkeypatch
):
    core = tree.llm.llm_engine.engine_core.engine_core
    masker, prompts = core.scheduler.structured_output_manager, ending_with(G)[:1]
    monkeypatch.setattr(masker.allowance, "seconds", lambda: math.inf)
    params = SamplingParams(
        temperature=0,
        structured_outputs=Grammar(regex='b:}g"{b}"g:{'.replace("{", "[{]").replace("}", "[}]")),
    )
    expected, steps, gives_hints = (
        plain.generate(prompts, params.clone()).tokens,
        [],
        masker.gives_hints,
    )
    for is_on in (gives_hints, False):
        monkeypatch.setattr(masker, "gives_hints", is_on)
        run = tree.generate(prompts, params.clone())
        assert run.tokens == expected
        steps.append(run.counts["drafts"])
    assert (steps[0] < steps[1]) == gives_hints  # a star has no use for them


def test_penalties_get_a_tree_and_count_each_nodes_own_path(tree, plain):
    params = [
        greedy(16, repetition_penalty=1.4),
        greedy(16, presence_penalty=0.7, frequency_penalty=0.3),
        sampled(6, repetition_penalty=1.2, frequency_penalty=-0.2),
    ]
    run = tree.generate(PROMPTS, params)
    assert run.tokens == plain.generate(PROMPTS, params).tokens
    assert (run.drafts_per_step, run.counts["side_branches"] >= 3) == (15, True)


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
