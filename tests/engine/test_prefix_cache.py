"""A conversation's next turn finds as many cached tokens with a drafter as with none."""

import pytest

from tests.engines import engine, engine_with, greedy, proposals, random_prompts, thorough

pytestmark = pytest.mark.emulated

TREE = {"tree": "best-first", "nodes": 3, "scores": "drafter"}
BLOCK = 64  # of the hybrid


def next_turn(started, length):
    """The answer has 6 tokens, so it may cross into another block."""
    prompt = random_prompts(length)[0] | {"cache_salt": str(length)}
    (answer,) = started.generate([prompt], greedy(6)).tokens
    return prompt | {"prompt_token_ids": [*prompt["prompt_token_ids"], *answer, 1, 2, 3]}


def hits(started):
    turns = (next_turn(started, length) for length in (BLOCK - 3, BLOCK + 9, 2 * BLOCK - 3))
    return [started.generate([turn], greedy(1)).counts["prefix_cache_hits"] for turn in turns]


@pytest.mark.parametrize(
    ("target", "drafter", "settings"),
    [
        ("qwen3_5_with_mtp", "windowed_dflash", TREE),
        thorough("qwen3_5_with_mtp", "short_windowed_dflash", TREE),
        thorough("moe", "windowed_dflash", {"trunc": 0.1}),
    ],
)
def test_a_drafters_window_costs_no_hit(models, target, drafter, settings):
    target = getattr(models, target)
    with engine(target, block_size=BLOCK, disable_log_stats=False) as plain:
        expected = hits(plain)
    with engine_with(models, drafter, settings, 3, target, block_size=BLOCK) as drafting:
        assert hits(drafting) == expected == [BLOCK, BLOCK, 2 * BLOCK]


def test_the_drafts_after_a_hit_in_an_answer_are_those_after_a_miss(models):
    with engine_with(models, "windowed_dflash", TREE, 3, models.qwen3_5_with_mtp) as tree:
        turn = next_turn(tree, BLOCK - 3)
        hit, after_hit = proposals(tree, [turn], greedy(4))
        miss, after_miss = proposals(tree, [turn | {"cache_salt": "other"}], greedy(4))
    assert (hit.counts["prefix_cache_hits"], miss.counts["prefix_cache_hits"]) == (BLOCK, 0)
    assert after_hit == after_miss and after_hit
