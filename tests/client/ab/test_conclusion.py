import json
import math
import random
from pathlib import Path

import pytest

from graft.client.ab import command, conclusion, report, verdict

TAIL = "first_token_p99_ms"


def results_of(ratios, tails=None, figure="tokens_a_second", **options):
    """Make the results of one load, from B's ratio to A in each round."""
    load = {"concurrency": 8} if figure == "tokens_a_second" else {"concurrency": None, "rate": 2}
    rounds = [
        {"side": side, "requests": 8, "tokens_a_second": 1, TAIL: tail**side}
        | load
        | {figure: ratio**side}
        for ratio, tail in zip(ratios, tails or [1] * len(ratios), strict=True)
        for side in (0, 1)
    ]
    summary = verdict.summarise(rounds)
    results = {
        "sides": [{"name": "a"}, {"name": "b"}],
        "options": {"rounds": len(ratios), **options},
        "verdict": verdict.overall(summary),
        "summary": summary,
        "outputs": {"compared": 0, "equal": 0, "differences": []},
        "outputs_agree": True,
        "failed": [0, 0],
        "first_errors": [None, None],
        "rounds": rounds,
    }
    return results | {"conclusion": conclusion.of(results)}


@pytest.mark.parametrize(
    ("ratios", "tails", "text", "codes"),
    [
        ([0.22, 0.39, 0.69], None, "inconclusive", [0, 6, 0]),
        ([0.99, 1, 1.01], None, "no difference shown", [0, 0, 0]),
        ([0.5, 0.51, 0.52], None, "B is slower", [3, 3, 3]),
        (
            [1.3, 1.31, 1.32],
            [2, 2.05, 2.1],
            "B is faster, but B's tail latency is worse",
            [0, 0, 7],
        ),
        ([1.3, 1.31, 1.32], [1.02] * 3, "B is faster", [0, 0, 0]),
        ([1.3, 1.31, 1.32], [0.5, 1, 9], "B is faster", [0, 0, 0]),
    ],
)
def test_the_conclusion_changes_the_exit_code_only_with_its_flag(ratios, tails, text, codes):
    gates = [{}, {"require_conclusive": True}, {"protect_tail": True}]
    assert [command.exit_code(results_of(ratios, tails, **g), False) for g in gates] == codes
    assert f"Speed: {text}." in report.as_text(results_of(ratios, tails))


def test_at_a_fixed_rate_the_verdict_rests_on_what_a_user_gets():
    assert results_of([1.3, 1.31], figure="user_tokens_a_second")["verdict"] == verdict.FASTER


@pytest.mark.parametrize(("ratio", "noise"), [(0.39, 0.6), (1.1, 0.15), (1, 0.08)])
def test_the_rounds_that_it_asks_for_mostly_settle_it(ratio, noise):
    first = results_of([ratio * math.exp(noise * n) for n in (-1, 0, 1)])
    rounds, generator = first["conclusion"]["rounds_needed"], random.Random(0)
    assert f"give --rounds {rounds}." in report.as_text(first)
    again = [
        results_of([ratio * generator.lognormvariate(0, noise) for _ in range(rounds)])
        for _ in range(100)
    ]
    assert 55 <= sum(not each["conclusion"]["inconclusive"] for each in again) <= 97


def test_a_gain_at_one_load_does_not_hide_an_open_question_at_another():
    results = results_of([1.3, 1.31, 1.32])
    results["summary"] += [results_of([0.2, 0.4, 0.7])["summary"][0] | {"concurrency": 64}]
    assert conclusion.of(results)["text"] == "B is faster, and it is inconclusive at concurrency 64"


def test_the_first_releases_results_are_still_read():
    results = json.loads(Path(__file__).with_name("first_release.json").read_text())
    assert command.exit_code(results, require_faster=False) == 0
    text, page = report.as_text(results), report.as_html(results)
    assert "0.390  0.094 to 1.612  inconclusive" in text and "Prompt 1, token 2" in text
    assert "Speed: inconclusive." in page and "up to 128 tokens" in page and "<svg" in page
