"""Every kind of drafter feeds a tree, and drafts as well after a side branch as after a chain."""

import pytest

from tests.engines import assert_same_logprobs, engine, engine_with, greedy, random_prompts

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 20)
PARAMS = greedy(14, logprobs=2)
DEPTH = 3


def record(started):
    """The run, and by (prompt, tokens so far) the first choices and the drafts accepted."""
    runner = started.llm.llm_engine.model_executor.driver_worker.model_runner
    propose, steps, last = runner.speculator.propose, {}, {}

    def recording(batch, *args, **kwargs):
        drafts, states = propose(batch, *args, **kwargs), runner.req_states
        for row, slot in enumerate(batch.idx_mapping.tolist()):
            state = (int(states.prompt_len.np[slot]), int(states.total_len.gpu[slot]))
            if slot in last:
                steps[last[slot][0]] = (last[slot][1], state[1] - last[slot][0][1] - 1)
            last[slot] = (state, runner.speculator.draft_tokens[row].tolist())
        return drafts

    runner.speculator.propose = recording
    return started.generate(PROMPTS, PARAMS), steps


@pytest.mark.parametrize(
    "drafter",
    [
        *("dflash", "dflash2", "dspark", "dspine", "eagle1", "eagle3"),
        *("moe_with_mtp", "three_layer_mtp", "standalone"),
    ],
)
def test_from_the_same_state_siblings_only_add_to_what_the_stock_chain_gains(models, drafter):
    with engine_with(models, drafter, {}, DEPTH) as stock:
        expected, chain_steps = record(stock)
    with engine_with(models, drafter, {"tree": "star", "width": 4}, DEPTH) as star:
        run, star_steps = record(star)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] >= 3

    both = [(chain_steps[state], star_steps[state]) for state in chain_steps.keys() & star_steps]
    assert len(both) >= 6
    assert not [(chain, star) for chain, star in both if chain[0] != star[0] or chain[1] > star[1]]
    assert any(chain[1] < star[1] for chain, star in both)


def test_best_first_from_an_mtp_head(models):
    with engine(models.dense_with_mtp) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, "dense_with_mtp", {"tree": "best-first", "nodes": 12}) as tree:
        run = tree.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] >= 3


def test_a_block_drafters_layers_are_built_for_its_own_depth(models):
    with engine_with(models, "beam_dflash2", {"tree": "best-first", "nodes": 15}, DEPTH) as tree:
        drafter = tree.llm.llm_engine.model_executor.driver_worker.model_runner.speculator.model
        layers = [each for each in drafter.modules() if "GroupedConv" in type(each).__name__]
        assert {layer.block_size for layer in layers} == {DEPTH + 1}


@pytest.mark.parametrize("builder", ["star", "best-first"])
def test_a_drafters_tokens_past_the_targets_vocabulary_are_left_out(models, monkeypatch, builder):
    monkeypatch.setattr("graft.engine.pairing._PADDING", 1)  # 1% of so few tokens is none
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, "wider_eagle", {"tree": builder, "nodes": 12}, 1) as tree:
        run = tree.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0
