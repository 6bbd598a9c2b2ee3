"""Truncation with other drafters, trees, sampling and two ranks."""

import json
import threading

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import (
    NO_WEIGHTS,
    assert_same_logprobs,
    control,
    engine,
    engine_with,
    greedy,
    random_prompts,
    runner_of,
    thorough,
)

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("routes")]

PROMPTS = random_prompts(3, 20)
DEPTH = 4


def unspeculated(model, params):
    with engine(model) as plain:
        return plain.generate(PROMPTS, params)


@pytest.mark.parametrize("drafting", [thorough("greedy"), "probabilistic"])
def test_sampled_output_keeps_the_targets_distribution(models, drafting):
    prompt, samples = PROMPTS[0]["prompt_token_ids"], 256
    params = [SamplingParams(seed=seed, max_tokens=3, ignore_eos=True) for seed in range(samples)]
    options = {"speculation": {"draft_sample_method": drafting}, "max_num_seqs": 64}
    with engine(models.moe, models.dflash, 2, {"trunc": 0.3, "uncut_every": 99}, **options) as cut:
        run = cut.generate(PROMPTS[:1] * samples, params)
    assert 0.2 < run.verified_per_step < 1.2 and run.counts["accepted_tokens"] > 10

    # Given what came before it, each token must be a draw from the target.
    tokens = torch.tensor([prompt + each for each in run.tokens])
    logits = AutoModelForCausalLM.from_pretrained(models.moe)(tokens).logits
    chances, drawn = logits[:, -3:-1].softmax(-1).flatten(0, 1), tokens[:, -2:].flatten()
    surplus = torch.nn.functional.one_hot(drawn, 8) - chances
    by_token = surplus.sum(0) / (chances * (1 - chances)).sum(0).sqrt()
    surprise = (surplus * chances.log()).sum(1)
    assert by_token.abs().max() < 3.5
    assert surprise.mean().abs() / surprise.std() * len(surprise) ** 0.5 < 3.5


@pytest.mark.parametrize(
    "drafter", ["dflash2", "dspark", "dspine", "eagle3", "standalone", "moe_with_mtp"]
)
def test_every_kind_of_drafter_is_cut_by_its_own_predictions(models, drafter):
    target = models.moe_with_mtp if drafter == "moe_with_mtp" else models.moe
    speculation = {} if drafter == "standalone" else NO_WEIGHTS
    settings = {"trunc": 0.1, "uncut_every": 99}
    depth = 3 if drafter in ("dspark", "dspine") else DEPTH
    with engine(target, getattr(models, drafter), depth, settings, speculation) as cut:
        run = cut.generate(PROMPTS, greedy(8))
    assert run.tokens == unspeculated(target, greedy(8)).tokens
    assert 0 < run.verified_per_step < depth


@pytest.mark.parametrize(
    ("target", "drafter", "settings"),
    [
        ("qwen3_5_moe", "standalone", {}),
        ("deep_latent", "dflash", {}),
        thorough("deep_sparse", "dflash", {}),
        thorough("qwen3_5_moe", None, {"tree": "path", "nodes": 4}),
        thorough("deep_latent", "standalone", {"tree": "path", "nodes": 4}),
    ],
)
def test_a_chain_is_cut_through_mla_and_recurrent_layers(models, target, drafter, settings):
    target, params = getattr(models, target), greedy(12, logprobs=2)
    settings = settings | {"trunc": 0, "live": 1}
    with engine_with(models, drafter, settings, DEPTH, target) as cut:
        model, outputs = runner_of(cut).model, []
        model.register_forward_hook(lambda _, inputs, output: outputs.append(output))
        run = cut.generate(PROMPTS, params)
    assert_same_logprobs(run, unspeculated(target, params))
    assert run.counts["accepted_tokens"] > 0 and run.verified_per_step <= 1
    assert outputs and not any(each.isnan().any() for each in tree_leaves(outputs))


@pytest.mark.parametrize(
    ("drafter", "settings"),
    [
        (None, {"tree": "auto", "nodes": 7}),
        ("dspark", {"tree": "star", "nodes": 6}),
        thorough("dspine", {"tree": "best-first", "nodes": 7, "scores": "drafter"}),
    ],
)
def test_trees_are_cut_with_no_drafter_and_with_markov_heads(models, tmp_path, drafter, settings):
    settings = settings | {"trunc": 0.1, "uncut_every": 99, "trunc_log": tmp_path / "log"}
    with engine_with(models, drafter, settings, 3, models.moe) as cut:
        run = cut.generate(PROMPTS, greedy(16))
    assert run.tokens == unspeculated(models.moe, greedy(16)).tokens
    assert 0 < run.verified_per_step < run.drafts_per_step
    first = json.loads((tmp_path / "log").read_text().splitlines()[0])
    assert len(first["confidences"]) == (3 if drafter else 0)


@pytest.mark.parametrize(
    ("target", "cut"),
    [
        ("moe", {"trunc": 0.06}),
        ("moe", {"trunc": 0, "live": 9}),
        ("qwen3_5_moe", {"trunc": 0.06}),
        ("deep_latent", {"trunc": 0.06}),
    ],
)
def test_trees_are_cut_too_with_a_grammar_and_without(models, target, cut):
    target = getattr(models, target)
    grammar = StructuredOutputsParams(regex="([a-d][c-g]){9}")
    params = [greedy(16, logprobs=2, structured_outputs=grammar), greedy(16, logprobs=2)]
    with engine(target, models.dflash, settings={"tree": "best-first", "nodes": 20} | cut) as tree:
        run = tree.generate(PROMPTS, params)
    assert_same_logprobs(run, unspeculated(target, params))
    assert run.counts["side_branch_requests"] == {"0", "1"}
    assert 2 < run.verified_per_step < 15 < run.drafts_per_step


def test_two_ranks_change_on_the_same_step_and_cut_the_same_rows(models, tmp_path, forked_ranks):
    settings, done = {"trunc": 0.1, "control": tmp_path / "control"}, threading.Event()

    def keep_changing():
        while not done.is_set():
            for cut in ("live 1", "tau 0.1", "off"):
                control(tmp_path / "control", cut)

    with engine(models.moe, models.dflash, settings=settings, tensor_parallel_size=2) as ranks:
        changer = threading.Thread(target=keep_changing)
        changer.start()
        try:
            run = ranks.generate(PROMPTS, greedy(40))
        finally:
            done.set()
            changer.join()
    first, second = run.ranks
    assert (first["controls"], first["dead_rows"]) == (second["controls"], second["dead_rows"])
    assert len({str(values) for values in first["controls"]}) == 3
    assert run.tokens == unspeculated(models.moe, greedy(40)).tokens
