"""The budget on a simulated server with arrivals, against the best size that can be pinned."""

import functools
import random
import statistics

import pytest

from graft.experimental.tree.sizing.costs import Costs, Graphs, Step
from graft.experimental.tree.sizing.profile import Profile
from tests.tree.sizing.service import BUSY_H100, SIZES, BusyH100, Service

QUIET, BUSY, CHATTING = (1, "copying"), (64, "guessing"), (8, "chat")


@functools.cache
def pinned(machine, users, traffic, prompt=40, context=0):
    """The throughput at each size."""
    speeds = []
    for nodes in (n for n in SIZES if users * (n + 1) <= 1024):
        service = Service(machine, seed=1, pinned=nodes)
        service.context = context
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


@pytest.mark.parametrize(
    ("machine", "before", "after"),
    [
        ("H100, MoE", (1, "weak"), (1, "useless")),
        ("H100, MoE", (64, "chat"), (8, "useless")),
        ("H100, MoE", (8, "weak"), (32, "weak")),
        ("H100", (1, "chat"), (1, "useless")),
        ("H100", (64, "chat"), (8, "useless")),
    ],
    ids=str,
)
def test_a_second_after_erratic_text_has_changed_it_has_followed(machine, before, after):
    speeds = []
    for seed in range(6):
        service = Service(machine, seed)
        service.is_erratic = True
        service.run(3, *before)
        del service.left[after[0] :]
        service.run(1, *after)
        speeds.append(service.run(2, *after)[0])
    assert statistics.mean(speeds) > 0.97 * max(pinned(machine, *after))


@pytest.mark.parametrize("load", [(4, "chat"), (1, "guessing")], ids=str)
def test_it_follows_short_and_long_contexts_that_take_turns_every_two_seconds(load):
    """With no term for the context, the long ones got 0.92 and 0.87."""
    speeds = {500: [], 128_000: []}
    for seed in range(4):
        service = Service("H100", seed)
        for service.context in [*speeds] * 6:
            speeds[service.context].append(service.run(2, *load)[0])
    for context, own in speeds.items():
        assert statistics.mean(own) > 0.94 * max(pinned("H100", *load, context=context))


@pytest.mark.parametrize("users", [1, 8, 64])
def test_a_second_after_slow_filters_have_come_it_has_followed(users):
    """vLLM's top-k can take that long on an H100. In one regime with the rest, 8 users got 0.7."""

    def speed(service):
        service.run(2, users, "weak")
        service.filter_ms, service.left = 0.27, []
        service.run(1, users, "chat")
        return service.run(4, users, "chat")[0]

    best = max(speed(Service("H100", 1, nodes)) for nodes in (0, 1, 3, 7, 15))
    assert statistics.mean(speed(Service("H100", seed)) for seed in range(4)) > 0.95 * best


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


def test_it_follows_loads_that_ramp_up_after_a_slow_start_and_through_stalls():
    services = [Service("H100", seed) for seed in range(4)]
    for service in services:
        service.rivals = 7
        service.run(1.5, 4, "guessing")
        service.rivals = 0
    for users, traffic in ((1, "chat"), (32, "guessing"), (64, "copying"), (256, "guessing")):
        for service in services:
            service.stalls = 0.003
            service.ramp(0.75, users, traffic)
            service.run(1.25, users, traffic)
        speeds, estimates = zip(*(each.run(3, users, traffic) for each in services), strict=True)
        assert statistics.mean(speeds) > 0.96 * max(pinned("H100", users, traffic))
        assert min(estimates) > 0


def test_it_stops_drafting_when_a_load_ramps_up_past_the_last_tree_that_pays():
    """Where a winning trial of 0 nodes still ended after 8 steps, one ramp in ten got 0.88."""

    def busy(seed, nodes=None):
        service = Service("H100", seed, nodes, BUSY_H100)
        service.machine, service.stalls = BusyH100(seed), 0.002
        return service

    def after_a_ramp(service):
        service.ramp(1, 128, "sampled")
        service.run(1, 128, "sampled")
        speed = service.run(5, 128, "sampled")[0]
        for users in (64, 32, 16, 2):
            del service.left[users:]
            service.run(0.35, users, "sampled")
        return speed

    plain, drafted = (after_a_ramp(busy(1, nodes)) for nodes in (0, 1))
    speeds = [after_a_ramp(each) for each in map(busy, range(20)) for _ in range(3)]
    assert drafted < 0.9 * plain
    assert statistics.mean(speeds) > 0.985 * plain
    assert sum(speed < 0.9 * plain for speed in speeds) <= 2


def test_what_it_has_not_seen_stays_plausible_however_often_the_steps_change():
    costs, generator = Costs(Graphs(2048, 2048), Profile.untimed(True)), random.Random(0)
    for turn in range(200):
        for _ in range(20):
            seconds = (0.05 if turn == 0 else 0.008 + 0.003 * (turn % 2)) * generator.gauss(1, 0.01)
            costs.observe(Step.steady(1, 63), seconds)
    terms = costs.terms([Step.steady(32, nodes) for nodes in SIZES])
    times = costs.times(terms)
    assert costs.changes > 10 and costs.doubts(terms, 2).max() < 1
    assert list(times) == sorted(times) and times[-1] > 2 * times[2]


@pytest.mark.parametrize(
    "spell", [[1e-5] * 2, [1e-4] * 50, [0.5] * 50], ids=["once", "fast", "slow"]
)
def test_it_recovers_soon_from_a_spell_of_absurd_times(spell):
    costs, step = Costs(Graphs(2048, 2048), Profile.untimed(True)), Step.steady(8, 15)
    for seconds in [0.01] * 100 + spell + [0.01] * 30:
        costs.observe(step, seconds)
    times = costs.times(costs.terms([step, Step.steady(8, 0)])) * costs.unit
    assert times[0] == pytest.approx(0.01, rel=0.05) and 0.4 < times[1] / times[0] < 0.9


def test_a_pinned_size_gives_no_estimate_until_no_speculation_has_been_timed():
    service = Service("dense")
    service.budget.choose = lambda batch, cap: 63
    assert service.run(2, *QUIET)[1] == 0
    del service.budget.choose
    assert service.run(2, *QUIET)[1] > 1
