"""Branches in the real engine: each is the drafter's own chain, and the output is unchanged."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    proposals,
    random_prompts,
    thorough,
)
from tests.latent_models import SELECTED

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 14)
DEPTH, WIDTH = 4, 3
TARGETS = {
    "standalone": "dense",
    "eagle3": "dense",
    "dense_with_mtp": "dense_with_mtp",
    "assistant": "assisted",
}


def start(models, drafter, settings, **arguments):
    target = getattr(models, TARGETS.get(drafter, drafter))
    return engine_with(models, drafter, settings, DEPTH, target, **arguments)


def start_from_choice(speculator, rank):
    """Makes a stock drafter begin its chain with another first token."""

    def sample_draft(hidden, positions, idx_mapping, temperature, seeds, step, *others):
        best = speculator.compute_draft_logits(hidden, 0).topk(WIDTH).indices
        return best[:, rank if step == 0 else 0].contiguous()

    speculator.sample_draft = sample_draft


@pytest.mark.parametrize(
    "drafter",
    [*TARGETS, "latent_with_mtp", "sparse_with_mtp", thorough("reusing_with_mtp")],
)
def test_each_branch_is_the_stock_chain_from_its_first_token(models, drafter):
    params, chains = greedy(7, logprobs=2), []
    prompts = random_prompts(3, SELECTED + 5) if drafter == "sparse_with_mtp" else PROMPTS
    with start(models, drafter, {}) as stock:
        speculator = stock.llm.llm_engine.model_executor.driver_worker.model_runner.speculator
        for rank in range(WIDTH):
            start_from_choice(speculator, rank)
            expected, found = proposals(stock, prompts, params)
            chains.append(found)
    settings = {"tree": "branches", "width": WIDTH}
    settings |= {"draft_path": "kernel"} if drafter == "assistant" else {}
    with start(models, drafter, settings) as tree:
        run, trees = proposals(tree, prompts, params)

    assert_same_logprobs(run, expected)
    if drafter == "assistant":
        assert run.counts["draft_paths"]["kernel"] > run.counts["draft_paths"]["loop"] == 0
    assert run.drafts_per_step == DEPTH * WIDTH
    for rank, found in enumerate(chains):
        states = sorted(found.keys() & trees.keys())
        assert len(states) >= 4
        assert [trees[each][rank * DEPTH :][:DEPTH] for each in states] == [*map(found.get, states)]


@pytest.mark.parametrize(
    "settings",
    [{"tree": "branches"}, thorough({"tree": "best-first", "nodes": 4, "scores": "drafter"})],
    ids=["noised", "best-first"],
)
def test_the_assistants_kernel_and_loop_fill_the_same_lists(models, settings):
    params = SamplingParams(seed=3, max_tokens=4, ignore_eos=True)
    with start(models, "assistant", settings | {"width": WIDTH, "draft_path": "kernel"}) as tree:
        speculator = tree.llm.llm_engine.model_executor.driver_worker.model_runner.speculator
        propose, launch = speculator.propose, speculator.launch

        def both(*args, **kwargs):
            found = []
            for speculator.launch in (None, launch):
                speculator.choices.scores.zero_()
                drafts = propose(*args, **kwargs)
                found.append([each.clone() for each in launch.outputs])
            tokens, scores, follows, _ = zip(*found, strict=True)
            assert torch.equal(*tokens)
            torch.testing.assert_close(*scores, atol=1e-3, rtol=0)
            assert torch.equal(*follows) or settings["tree"] == "branches"
            return drafts

        speculator.propose = both
        paths = tree.generate(PROMPTS, params).counts["draft_paths"]
    assert paths["kernel"] >= paths["loop"] >= 2


def test_best_first_keeps_the_best_of_what_a_beam_of_w_finds(models):
    settings = {"tree": "best-first", "nodes": 20, "scores": "drafter"}  # so, a width of 4
    with start(models, "standalone", settings) as tree:
        run, trees = proposals(tree, PROMPTS[1:], greedy(8))
    drafter = AutoModelForCausalLM.from_pretrained(models.standalone)
    text = PROMPTS[1]["prompt_token_ids"] + run.tokens[0]

    checked = [(length, drafts) for (_, length), drafts in trees.items() if length < len(text)]
    for length, drafts in checked:
        beam, scores = [()], {(): 0.0}
        for _ in range(DEPTH):
            logits = drafter(torch.tensor([[*text[:length], *path] for path in beam])).logits[:, -1]
            children = {
                (*path, token): scores[path] + score
                for path, row in zip(beam, logits.log_softmax(-1).tolist(), strict=True)
                for token, score in enumerate(row)
            }
            scores |= children
            chain = (*beam[0], int(logits[0].argmax()))
            beam = [chain, *sorted(children.keys() - {chain}, key=scores.get, reverse=True)][:4]
        assert drafts == [path[-1] for path in sorted(scores, key=scores.get, reverse=True)[1:21]]
    assert len(checked) >= 2


@pytest.mark.parametrize("tree", ["branches", "best-first"])
def test_sampling_chains_and_the_end_of_the_context_are_unchanged(models, tree):
    prompts = random_prompts(4, 9, 38)
    params = [
        SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=1),
        greedy(8, logprobs=1, bad_words=["ab"]),
        greedy(None, logprobs=1),
    ]
    with engine(models.dense, max_model_len=48) as plain:
        expected = plain.generate(prompts, params)
    settings = {"tree": tree, "width": WIDTH, "nodes": 12}
    with start(models, "standalone", settings, max_model_len=48) as started:
        run = started.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.tokens_per_step > 1.5


@pytest.mark.parametrize(
    ("drafter", "settings", "reason"),
    [
        ("dflash", {}, "Branches need an EAGLE-3, MTP or standalone drafter"),
        ("standalone", {"draft_path": "kernel"}, "--draft-path needs Gemma-4's assistant"),
        ("standalone", {"trunc": 0.3}, "--trunc can cut branches only"),
        ("standalone", {"tree": "best-first", "width": 33}, "At most 32 branches"),
    ],
)
def test_what_cannot_branch_is_refused(models, drafter, settings, reason):
    start = engine_with(models, drafter, {"tree": "branches"} | settings)
    with pytest.raises(ValueError, match=reason), start:
        pass
