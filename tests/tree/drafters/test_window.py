"""--drafter-window changes the drafts of a long text, and no answer."""

import pytest

from tests.engines import (
    assert_same_logprobs,
    engine,
    greedy,
    load_pair,
    proposals,
    runner_of,
    with_settings,
)
from tests.tree.test_limits import configure

TREE = {"tree": "best-first", "nodes": 7, "scores": "drafter"}


@pytest.mark.emulated
def test_the_drafter_sees_only_its_window_and_a_second_turn_hits_the_cache(pairs):
    target, drafter, texts, _ = load_pair(pairs, "dense")
    prompts, params, found = [texts[0], "".join(texts)], greedy(12, logprobs=1), []
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    for window in ({}, {"drafter_window": 64}):
        with engine(target, drafter, settings=TREE | window) as tree:
            run, drafts = proposals(tree, prompts, params)
            groups = runner_of(tree).kv_cache_config.kv_cache_groups
            hits = tree.generate(prompts[1:], greedy(1)).counts["prefix_cache_hits"]
        assert_same_logprobs(run, expected)
        windows = {getattr(each.manager_config.params, "sliding_window", None) for each in groups}
        assert windows == {None, window.get("drafter_window")}
        found.append(
            (
                hits,
                *(
                    {k: v for k, v in drafts.items() if (k[1] > 64) == is_long}
                    for is_long in (False, True)
                ),
            )
        )
    (hits, short, long), (own_hits, own_short, own_long) = found
    assert short == own_short != {} and long != own_long and hits == own_hits > 0


def test_another_kind_of_drafter_is_refused(models):
    with with_settings(drafter_window=64), pytest.raises(ValueError, match="only for a DFlash"):
        configure(models.dense, models.standalone)
