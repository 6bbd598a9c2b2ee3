import math
import random
import threading

import pytest

from graft.experimental.tree.grammar.workload import Workload


def run(costs, seconds, threads=8):
    """By request, the seconds that it was given and whether a helper filled it."""
    now, calls = [0.0], {}
    workload = Workload(clock=lambda: now[0])
    workload.threads = threads

    def fill(index, share):
        assert index not in calls
        now[0] += min(costs[index], share)
        calls[index] = (share, threading.current_thread() is not threading.main_thread())

    workload.run(fill, len(costs), seconds)
    return [calls[index] for index in range(len(costs))]


def test_quick_masks_take_no_helper_even_after_one_slower_request():
    assert not any(is_helped for _, is_helped in run([5e-4] + [1e-4] * 7, 0.0025))


@pytest.mark.parametrize("seconds", [0.0025, math.inf])
def test_slow_masks_go_to_the_helpers_after_the_first_request(seconds):
    assert [is_helped for _, is_helped in run([0.01] * 8, seconds)] == [False] * 2 + [True] * 6


def test_one_request_gets_all_the_time_and_one_thread_shares_it_equally():
    assert run([1.0], 0.004) == [(0.004, False)]
    assert run([1.0] * 4, 0.004, threads=1) == [(0.001, False)] * 4


@pytest.mark.parametrize("seed", range(20))
def test_each_request_is_filled_once_and_gets_some_of_the_time(seed):
    draw = random.Random(seed)
    costs = [10 ** draw.uniform(-5, -2) for _ in range(draw.randrange(1, 70))]
    shares = [share for share, _ in run(costs, 0.003, draw.randrange(1, 9))]
    assert all(0.003 / len(costs) * 0.99 <= share <= 0.003 for share in shares)
