"""The budget on a simulated server with arrivals, against the best size that can be pinned."""

import functools

import pytest

from tests.tree.sizing.service import SIZES, Service

QUIET, BUSY, CHATTING = (1, "copying"), (64, "guessing"), (8, "chat")


@functools.cache
def pinned(machine, users, traffic, prompt=40):
    """The throughput at each size."""
    speeds = []
    for nodes in (n for n in SIZES if users * (n + 1) <= 1024):
        service = Service(machine, seed=1, pinned=nodes)
        service.run(4, users, traffic, prompt)
        speeds.append(service.run(12, users, traffic, prompt)[0])
    return speeds


@pytest.mark.parametrize(
    "case",
    [
        ("dense", *QUIET),
        ("dense", *BUSY),  # where 7 nodes and a prefill are too many for a graph
        ("dense", 64, "useless"),
        ("dense", 32, "chat"),
        ("dense", 8, "guessing", 2000),
        ("moe", 1, "chat"),
        ("whole graphs", *BUSY),
        ("slow CPU", 32, "guessing"),
    ],
    ids=str,
)
def test_two_seconds_after_boot_it_is_near_the_best_size_and_knows_its_speed_up(case):
    service, speeds = Service(case[0]), pinned(*case)
    service.run(2, *case[1:])
    speed, estimate = service.run(12, *case[1:])
    assert speed > 0.97 * max(speeds)
    assert estimate == pytest.approx(speed / speeds[0], rel=0.1)


@pytest.mark.parametrize(
    ("before", "after"),
    [(QUIET, BUSY), (BUSY, QUIET), ((8, "useless"), CHATTING), (CHATTING, (64, "useless"))],
    ids=str,
)
def test_two_seconds_after_a_change_of_load_or_traffic_it_has_followed(before, after):
    service = Service("dense")
    service.run(6, *before)
    service.run(2, *after)
    assert service.run(6, *after)[0] > 0.97 * max(pinned("dense", *after))


@pytest.mark.parametrize("machine", ["whole graphs", "slow CPU"])
def test_the_estimate_outlasts_a_start_on_a_gpu_that_others_were_using(machine):
    service = Service(machine)
    service.rivals = 2
    service.run(2, 64, "chat")
    service.rivals = 0
    for users in (32, 64):
        service.run(2, users, "guessing")
        speed, estimate = service.run(4, users, "guessing")
        assert estimate == pytest.approx(speed / pinned(machine, users, "guessing")[0], rel=0.1)


def test_a_pinned_size_gives_no_estimate_until_no_speculation_has_been_timed():
    service = Service("dense")
    service.budget.choose = lambda batch, cap: 63
    assert service.run(2, *QUIET)[1] == 0
    del service.budget.choose
    assert service.run(2, *QUIET)[1] > 1
