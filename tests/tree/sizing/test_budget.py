"""The budget on simulated machines, whose best size is known."""

import math
import random

import pytest

from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.sizing.costs import Graphs, Step
from graft.experimental.tree.sizing.profile import Profile

SIZES = [0, 1, 3, 7, 15, 31, 63]
MACHINES = {  # the time of a step
    "bound by weights": lambda batch, n: math.hypot(1, batch * (n + 1) / 500) + 0.3 * (n > 0),
    "bound by arithmetic": lambda batch, n: 1 + batch * (n + 1) / 20 + 0.2 * (n > 0),
    "bound by the host": lambda batch, n: 1 + 1.2 * (n > 0) + batch * n / 20000,
}
DRAFTERS = {"good": 0.7, "poor": 0.12, "useless": 0.0}  # tokens that each rung adds


class Simulation:
    def __init__(self, machine, max_rows=2048):
        self.budget = Budget(SIZES, Graphs(max_rows, max_rows), Profile.untimed(True), max_rows)
        self.cost = MACHINES[machine]
        self.generator, self.drift, self.stall = random.Random(machine), 1.0, range(0)
        self.verified, self.accepted, self.chosen = [0] * 64, [0] * 64, [0, 0, 0]

    def share_of_best(self, batch, gain, steps, cap=63):
        tokens = time = 0
        for _ in range(steps):
            self.chosen.append(self.budget.choose(batch, cap))
            nodes, gained = self.chosen[-3], batch  # the choice runs ahead of the results
            for rung in range(SIZES.index(nodes)):
                self.verified[SIZES[rung] + 1] += batch
                wins = sum(self.generator.random() < gain for _ in range(batch))
                self.accepted[SIZES[rung + 1]] += wins
                gained += wins
            self.budget.gains.observe(self.verified, self.accepted)
            self.drift *= 1.001  # as contexts grow
            noise = self.generator.gauss(1, 0.02) * (5 if self.generator.random() < 0.01 else 1)
            noise *= 2 if len(self.chosen) in self.stall else 1
            seconds = self.cost(batch, nodes) * self.drift * noise
            self.budget.observe(Step.steady(batch, nodes), seconds, gained)
            tokens += 1 + gain * SIZES.index(nodes)
            time += self.cost(batch, nodes)
        speeds = [(1 + gain * rung) / self.cost(batch, n) for rung, n in enumerate(SIZES)]
        fits = [batch * (n + 1) <= self.budget.max_rows for n in SIZES]
        return tokens / time / max(speed for speed, fit in zip(speeds, fits, strict=True) if fit)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("batch", [1, 8, 64])
def test_it_settles_near_the_best_fixed_size(machine, drafter, batch):
    simulation = Simulation(machine)
    simulation.share_of_best(batch, DRAFTERS[drafter], 300)
    assert simulation.share_of_best(batch, DRAFTERS[drafter], 2000) > 0.98


def test_it_takes_up_drafting_again_when_the_traffic_changes():
    simulation = Simulation("bound by weights")
    simulation.share_of_best(8, 0.0, 1000)
    simulation.share_of_best(8, 0.7, 2000)
    assert simulation.share_of_best(8, 0.7, 1000) > 0.95


@pytest.mark.parametrize(("batch", "seed"), [(1, None), (8, None), (64, None), (64, 1), (64, 5)])
def test_it_takes_up_drafting_again_where_only_a_large_tree_wins(batch, seed):
    """With those seeds, a drift of all times was once put down to the size that was running."""
    simulation = Simulation("bound by the host")  # where up to 3 nodes lose at this gain
    simulation.generator.seed(seed or "bound by the host")
    simulation.share_of_best(batch, 0.0, 1000)
    simulation.share_of_best(batch, 0.5, 6000)
    assert simulation.share_of_best(batch, 0.5, 1000) > 0.95


@pytest.mark.parametrize("drafter", ["good", "useless"])
def test_a_stall_in_the_first_measurements_is_soon_forgotten(drafter):
    for start in range(0, 90, 3):
        simulation = Simulation("bound by weights")
        simulation.stall = range(start, start + 6)
        simulation.share_of_best(1, DRAFTERS[drafter], 200)
        assert simulation.share_of_best(1, DRAFTERS[drafter], 600) > 0.97, start


def test_it_stops_drafting_where_even_the_best_tree_loses():
    simulation = Simulation("bound by the host")  # where drafting costs far more than is guessed
    simulation.share_of_best(1, 0.7, 300)
    simulation.share_of_best(1, 0.15, 6000)
    assert simulation.share_of_best(1, 0.15, 8000) > 0.98


def test_no_choice_passes_the_cap_or_the_graphs():
    simulation = Simulation("bound by the host", max_rows=100)
    for batch, cap, most in [(1, 63, 63), (1, 20, 15), (12, 63, 7), (101, 63, 0), (1, 0, 0)]:
        simulation.share_of_best(min(batch, 100), 0.7, 200, cap)
        assert max(simulation.chosen[-200:]) == most


def test_trials_resume_soon_after_a_spell_at_a_fixed_size():
    simulation = Simulation("bound by weights")
    simulation.share_of_best(1, 0.0, 600)
    assert simulation.budget.choice.nodes == 0
    for _ in range(5000):  # whose requests end before they can gain what the counts promise
        simulation.budget.observe(Step.steady(1, 63), simulation.cost(1, 63), 0.5)
    simulation.share_of_best(1, 0.7, 1500)
    assert simulation.budget.choice.nodes > 0
