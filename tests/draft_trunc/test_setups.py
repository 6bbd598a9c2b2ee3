"""Truncation with other drafters, trees, sampling and two ranks."""

import threading

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import (
    NO_WEIGHTS,
    assert_same_logprobs,
    control,
    engine,
    greedy,
    random_prompts,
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


@pytest.mark.parametrize("drafter", ["dflash2", "eagle3", "standalone", "moe_with_mtp"])
def test_every_kind_of_drafter_is_cut_by_its_own_predictions(models, drafter):
    target = models.moe_with_mtp if drafter == "moe_with_mtp" else models.moe
    speculation = {} if drafter == "standalone" else NO_WEIGHTS
    settings = {"trunc": 0.1, "uncut_every": 99}
    with engine(target, getattr(models, drafter), DEPTH, settings, speculation) as cut:
        run = cut.generate(PROMPTS, greedy(8))
    assert run.tokens == unspeculated(target, greedy(8)).tokens
    assert 0 < run.verified_per_step < DEPTH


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
