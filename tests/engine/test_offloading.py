"""A prompt whose KV comes back from the CPU gives the output of one that is computed."""

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig

from graft import emulator
from tests.engines import (
    NEAR_TIE,
    assert_same_logprobs,
    budget_of,
    engine,
    first_difference_gaps,
    greedy,
    proposals,
    random_prompts,
    thorough,
)

TREE = {"tree": "star", "width": 6}
CUT = {"trunc": 0, "live": 2}
MIB = 1 << 20


def connector(name, **extra):
    config = KVTransferConfig(
        kv_connector=name,
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 8 * MIB} | extra,
    )
    return {"kv_transfer_config": config, "block_size": 16}


ANSWERS_TOO = connector("OffloadingConnector", offload_prompt_only=False)
SIMPLE = connector("SimpleCPUOffloadConnector")
BY_SIZE = {"kv_offloading_size": 1 / 128, "block_size": 16}
SYNCHRONOUS = {"async_scheduling": False}


def forget_on_the_gpu(started):
    """The connector holds blocks until it has heard that their copies are done."""
    for _ in range(20):
        started.generate(random_prompts(1), greedy(1))
        if started.llm.reset_prefix_cache():
            return
    pytest.fail("the copies did not end")


@pytest.mark.parametrize(
    ("target", "drafter", "settings", "offloading", "least_hit"),
    [
        ("dense", "dflash", TREE, ANSWERS_TOO, 32),
        ("dense", "dflash", TREE, SIMPLE, 32),
        thorough("dense", "dflash", TREE, BY_SIZE, 16),
        thorough("dense", "standalone", TREE, ANSWERS_TOO | SYNCHRONOUS, 32),
        thorough("dense", "standalone", TREE, SIMPLE | SYNCHRONOUS, 32),
        thorough("windowed", "standalone", TREE, ANSWERS_TOO, 16),
        thorough("moe", "dflash", CUT, ANSWERS_TOO, 32),
        thorough("moe", "dflash", CUT, SIMPLE, 32),
    ],
)
def test_a_second_turn_hits_blocks_that_were_written_in_speculating(
    models, target, drafter, settings, offloading, least_hit
):
    target, (prompt,) = getattr(models, target), random_prompts(17)
    with engine(target, getattr(models, drafter), 2, settings, **offloading) as started:
        first = started.generate([prompt], greedy(20))
        forget_on_the_gpu(started)
        again = [{"prompt_token_ids": prompt["prompt_token_ids"] + first.tokens[0]}]
        params = greedy(4, logprobs=8)
        if emulator.requested():
            params = SamplingParams(seed=1, max_tokens=4, logprobs=2, ignore_eos=True)
        run = started.generate(again, params)
    with engine(target) as plain:
        expected = plain.generate(again, params)

    assert run.counts["prefix_cache_hits"] == 0
    assert run.counts["external_prefix_cache_hits"] >= least_hit
    if emulator.requested():
        assert_same_logprobs(run, expected)
        assert first.counts["side_branches"] >= 3 or "tree" not in settings
    else:
        assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, expected))


@pytest.mark.emulated
@pytest.mark.thorough
def test_preempted_requests_resume_from_the_cpu(models):
    prompts, params = random_prompts(20, 21, 22), greedy(36, logprobs=2)
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, params)
    options = ANSWERS_TOO | {"num_gpu_blocks_override": 9, "max_model_len": 96}
    with engine(models.dense, models.dflash, 2, TREE, **options) as tree:
        scheduler, hits = tree.llm.llm_engine.engine_core.engine_core.scheduler, []
        load = scheduler.connector.update_state_after_alloc
        scheduler.connector.update_state_after_alloc = lambda request, blocks, tokens: (
            hits.append(tokens),
            load(request, blocks, tokens),
        )
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.counts["preemptions"] > 0 and run.counts["side_branches"] >= 3 and any(hits)


@pytest.mark.emulated
def test_dflash_drafts_as_well_from_blocks_that_were_written_with_no_nodes(models):
    settings = {"tree": "best-first", "max_nodes": 7, "scores": "drafter"}
    (prompt,) = random_prompts(12)
    with engine(models.dense, models.dflash, None, settings, **ANSWERS_TOO) as tree:
        budget = budget_of(tree)
        budget.choose = lambda batch, cap: 0
        first = tree.generate([prompt], greedy(9))
        forget_on_the_gpu(tree)
        budget.choose = lambda batch, cap: 7
        again = [{"prompt_token_ids": prompt["prompt_token_ids"] + first.tokens[0]}]
        run, loaded = proposals(tree, again, greedy(3))
        _, computed = proposals(tree, [again[0] | {"cache_salt": "another"}], greedy(3))
    assert run.counts["external_prefix_cache_hits"] == 16
    assert loaded and loaded == computed
