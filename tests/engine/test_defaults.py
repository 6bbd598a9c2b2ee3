"""A server with no memory flag starts. tests/launch/test_check.py has the choice of backends."""

import pytest

from tests.engines import engine, greedy, random_prompts

BEST_FIRST = {"tree": "best-first"}


@pytest.mark.emulated
def test_a_context_that_was_not_asked_for_is_shortened_to_fit(models):
    small = {"kv_cache_memory_bytes": 1 << 19}
    with engine(models.dense, models.dflash, None, BEST_FIRST, max_model_len=None, **small) as tree:
        assert 64 < tree.llm.llm_engine.model_config.max_model_len < 1024
        assert len(tree.generate(random_prompts(3), greedy(4)).tokens[0]) == 4
    start = engine(models.dense, models.dflash, None, BEST_FIRST, max_model_len=1024, **small)
    with pytest.raises(ValueError, match="max seq len"), start:
        pass


@pytest.mark.gpu
def test_vllms_own_memory_sizing_serves_600_requests_with_trees_and_truncation(models):
    unset = dict.fromkeys(
        ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes", "gpu_memory_utilization")
    )
    settings = BEST_FIRST | {"nodes": 7, "trunc": 0.05}
    # As on a server: a step has fewer tokens than the drafter needs for the most requests.
    options = unset | {"compilation_config": {}, "max_num_batched_tokens": 4096}
    with engine(models.moe, models.dflash, None, settings, **options) as tree:
        run = tree.generate(random_prompts(*[9, 40, 200] * 200), greedy(24))
    assert [len(tokens) for tokens in run.tokens] == [24] * 600
    assert run.counts["side_branches"] > 0 and run.verified_per_step < run.drafts_per_step


@pytest.mark.gpu
def test_the_output_is_the_same_after_sleep(models):
    settings = BEST_FIRST | {"nodes": 63, "scores": "drafter"}
    options = {"enable_sleep_mode": True, "enable_prefix_caching": False}
    with engine(models.dense, models.standalone, None, settings, **options) as tree:
        before = tree.generate(random_prompts(30), greedy(48))
        tree.llm.sleep()
        tree.llm.wake_up()
        after = tree.generate(random_prompts(30), greedy(48))
    assert after.tokens == before.tokens and after.counts["side_branches"] > 0
