import random

import pytest
from scipy import stats

from graft.client.ab import outputs, verdict
from graft.client.ab.outputs import Token, first_difference


def simulate(generator, gains, rounds=6):
    """Simulate rounds on a noisy, drifting machine, with B's gain at each concurrency."""
    results, step = [], 0
    for round in range(rounds):
        load = generator.lognormvariate(0, 0.2)
        for side in (0, 1)[:: -1 if round % 2 else 1]:
            step += 1
            for level, gain in enumerate(gains, 1):
                speed = load * (1 + 0.002 * step) * gain**side * generator.lognormvariate(0, 0.02)
                figures = dict.fromkeys(verdict.FIGURES) | {"tokens_a_second": speed}
                results.append({"side": side, "concurrency": level, **figures})
    return verdict.overall(verdict.summarise(results))


@pytest.mark.parametrize(("levels", "rounds"), [(1, 2), (2, 6), (5, 6)])
def test_a_against_a_shows_no_difference_in_19_runs_of_20(levels, rounds):
    generator = random.Random(levels)
    verdicts = [simulate(generator, [1] * levels, rounds) for _ in range(1000)]
    assert 930 <= verdicts.count(verdict.NO_DIFFERENCE) <= 970


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([1.1, 1], verdict.FASTER), ([0.9, 0.9], verdict.SLOWER), ([1.1, 0.9], verdict.MIXED)],
)
def test_a_tenth_is_seen_through_twice_as_much_shared_noise(gains, expected):
    generator = random.Random(0)
    assert [simulate(generator, gains) for _ in range(100)].count(expected) >= 93


def test_the_interval_is_that_of_a_paired_t_test_without_the_failed_rounds():
    a, b = [10, 12, 9, 14], [11, 14, 9.5, 15]
    result = verdict.paired([*a, None], [*b, 7], risk=0.05)
    low, high = stats.ttest_rel(stats.boxcox(b, 0), stats.boxcox(a, 0)).confidence_interval()
    assert stats.boxcox([result["low"], result["high"]], 0) == pytest.approx([low, high])
    assert verdict.paired([1, None], [1, 2], risk=0.05) is None


def test_the_first_difference_has_the_wider_of_the_two_gaps():
    same = Token(1, "x", {"x": 0})
    a, b = Token(2, "a", {"a": -1, "b": -1.25}), Token(3, "b", {"a": -1.5, "b": -1})
    found = {"token": 2, "before": "x", "texts": ["a", "b"], "gap": 0.5}
    assert first_difference([same, a, same], [same, b]) == found
    assert first_difference([a], [Token(3, "b", {"b": 0})])["gap"] is None
    assert first_difference([same, a], [same]) == found | {"texts": ["a", None], "gap": None}
    assert first_difference([same], [same]) is None


def test_answers_that_part_without_logprobs_are_neither_equal_nor_different():
    a, b = [Token("a", "a", {})], [Token("b", "b", {})]
    found = outputs.compare([a, a, [Token(1, "a", {"a": 0})]], [a, b, [Token(2, "b", {"b": 0})]])
    parted = [[each["prompt"] for each in found[name]] for name in ("unjudged", "differences")]
    assert (found["equal"], parted) == (1, [[2], [3]])
