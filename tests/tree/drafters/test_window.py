"""--drafter-window changes the drafts of a long text, and no answer."""

from unittest import mock

import pytest

from graft.experimental.tree.adapters.unread import UnreadChunks
from tests.engines import (
    assert_same_logprobs,
    engine,
    greedy,
    load_pair,
    proposals,
    random_prompts,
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


@pytest.mark.emulated
def test_it_skips_the_chunks_that_no_draft_and_no_cache_hit_will_read(models):
    """The second prompt branches off the first, and the third goes on from its end."""
    (text,), settings, found = random_prompts(430), TREE | {"drafter_window": 64}, []
    ids = text["prompt_token_ids"]
    prompts = [{"prompt_token_ids": each} for each in (ids, ids[:224] + [5] * 99, [*ids, 6])]
    for may_skip in (True, False):
        with engine(models.dense, models.dflash, 4, settings, max_num_batched_tokens=96) as tree:
            drafter = runner_of(tree).speculator
            drafter.has_windows &= may_skip
            with mock.patch.object(drafter, "propose", wraps=drafter.propose) as propose:
                runs = [proposals(tree, [each], greedy(3)) for each in prompts]
        hits = [run.counts["prefix_cache_hits"] for run, _ in runs]
        found.append((propose.call_count, hits, [drafts for _, drafts in runs]))
    (calls, hits, drafts), (all_calls, *expected) = found
    assert [hits, drafts] == expected and hits[2] == 384 and calls == all_calls - 2


@pytest.mark.parametrize(
    ("start", "shared", "expected"),
    [
        (0, 0, True),
        (800, 0, True),
        (801, 0, False),
        (300, 500, True),
        (301, 500, False),
        (500, 500, True),
    ],
)
def test_a_chunk_near_the_end_of_a_shared_prefix_is_taken_in(start, shared, expected):
    request = mock.Mock(
        num_computed_tokens=start, shared_prefix_boundary=shared, num_prompt_tokens=1000
    )
    scheduler = mock.MagicMock(requests={"a": request})
    unread = UnreadChunks(scheduler)
    unread.reach = 100
    assert unread.are_all(mock.Mock(num_scheduled_tokens={"a": 100})) == expected


def test_another_kind_of_drafter_is_refused(models):
    with with_settings(drafter_window=64), pytest.raises(ValueError, match="only for a DFlash"):
        configure(models.dense, models.standalone)
