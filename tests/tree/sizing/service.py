"""A simulated server with users who each send again at once, and with async scheduling."""

import math
import random
from collections import Counter, deque

from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.sizing.costs import Graphs, Step
from graft.experimental.tree.sizing.profile import Profile
from graft.experimental.tree.sizing.regimes import Regimes

SIZES = [0, 1, 3, 7, 15, 31, 63]
GRAPHS = Graphs(decode=2048, mixed=512)


def dense(step):
    """A step's milliseconds on the GPU, and on the CPU, which falls behind with no graph."""
    weights_or_rows = (6.8**4 + (step.rows / 42) ** 4) ** 0.25
    drafter = (1.5 + step.requests / 24) * (step.nodes > 0)
    gpu = weights_or_rows + step.requests / 35 + step.drafts / 140 + drafter
    if not GRAPHS.hold(step):
        return gpu, 42
    return gpu, 3 + (7 + 4 * (step.drafts > 0)) * (step.prefill > 0)


def moe(step):
    experts = 16 * -math.expm1(-step.rows / 16)
    gpu = 3.5 + experts + step.rows / 90 + (1 + step.requests / 40) * (step.nodes > 0)
    return gpu, 3 if GRAPHS.hold(step) else 50


def slow_gpu(step):
    return 30 + max(0, step.rows - 40) / 4 + (6 + step.requests / 2) * (step.nodes > 0), 3


def whole_graphs(step, slowness=1):
    """After a profile of an 8B model on an H100. The drafter takes in a tree's rows at once."""
    gpu, has_nodes = dense(step)[0], step.nodes > 0
    verifying = (step.drafts > 0) * (1 + step.requests / 50 + 2 * (not has_nodes))
    cpu = 3.2 + step.requests / 28 + has_nodes * (1.7 + step.requests / 70) + verifying
    return gpu, slowness * (cpu + 1.5 * (step.prefill > 0) + 40 * (step.rows > GRAPHS.decode))


def slow_cpu(step):
    return whole_graphs(step, slowness=1.7)


def h100(step):
    """Fitted to the steps of an 8B model with DFlash, from 1 to 256 requests."""
    target = (6.4**3 + (step.rows / 52) ** 3) ** (1 / 3) + step.rows / 170 + step.requests / 70
    drafter = (1.45 + max(0, step.requests - 12) / 18) * (step.nodes > 0)
    cpu = 3 + step.requests / 30 + 2 * (step.nodes > 0) + 40 * (step.rows > GRAPHS.decode)
    return target + drafter, cpu


def h100_moe(step):
    """After Qwen3-30B-A3B's steps on an H100 at batch 1: 3.1 ms plain, and 6.5 with a few nodes."""
    experts = 16 * (1 - (15 / 16) ** step.rows**0.9)
    drafter = (0.9 + max(0, step.requests - 12) / 18) * (step.nodes > 0)
    cpu = 2.2 + step.requests / 30 + 1.5 * (step.nodes > 0)
    return 2.1 + experts + step.rows / 170 + step.requests / 70 + drafter, cpu


BUSY_H100 = Profile.of(  # as an 8B model with DFlash in fp8 timed its graphs
    {1: 6.07, 16: 6.2, 64: 6.68, 128: 7.79, 256: 10.27, 512: 13.45, 1024: 22.15, 2048: 41.13},
    {1: 0.87, 16: 1.3, 32: 1.9, 64: 3.4, 128: 6.7, 256: 12.8},
)


class BusyH100:
    """Fitted to that server at 64 to 256 requests, with what the first tree after a pause adds."""

    def __init__(self, seed):
        self.random, self.runs = random.Random(seed), Counter()
        self.arrivals, self.was_drafting = 0, False

    def __call__(self, step):
        is_drafting, has_prefill = step.nodes > 0, step.prefill > 0
        passes = BUSY_H100.target.at(step.rows)
        passes += 0.6 * is_drafting * BUSY_H100.drafter.at(step.requests)
        gpu = 6.07 * passes + 0.5 + (step.requests + step.drafts) / 250 + 0.3 * has_prefill
        cpu = 2.5 + step.requests / 26 + (step.drafts > 0) + has_prefill * (1.2 + is_drafting)
        self.arrivals += step.prefill / 40
        if is_drafting:
            self.runs[step.requests, step.nodes] += 1
            cpu += 3 + step.requests / 36 + 6 * (self.runs[step.requests, step.nodes] == 3)
            if not self.was_drafting:
                gpu, cpu = gpu + 0.3, cpu + 2 + 0.15 * min(self.arrivals, step.requests)
            self.arrivals = 0
        self.was_drafting = is_drafting
        cpu += 12 * (has_prefill and self.random.random() < 0.04)
        return gpu, cpu * self.random.lognormvariate(0, 0.08)


MACHINES = {"dense": dense, "moe": moe, "slow GPU": slow_gpu}
WITH_WHOLE_GRAPHS = {"whole graphs": whole_graphs, "slow CPU": slow_cpu, "H100": h100}
WITH_WHOLE_GRAPHS["H100, MoE"] = h100_moe
TRAFFIC = {  # the acceptance length at each size
    "copying": [1, 1.9, 3.4, 5.2, 7.0, 8.3, 9.0],
    "chat": [1, 1.65, 2.3, 2.9, 3.4, 3.8, 4.1],
    "guessing": [1, 1.3, 1.55, 1.8, 2.05, 2.3, 2.5],
    "weak": [1, 1.3, 1.62, 1.92, 2.2, 2.4, 2.6],
    "sampled": [1, 1.56, 1.95, 2.25, 2.5, 2.7, 2.85],
    "useless": [1] * 7,
}


def roughly_timed(gpu, seed):
    """Random tokens read other experts than a tree's, and the CPU holds up the drafter."""
    chance, sizes = random.Random(f"boot {seed}"), [2**n for n in range(12)]
    power, slowness = chance.uniform(0.8, 1.3), chance.uniform(0.8, 1.6)
    one, noise = gpu(Step(1, 0, 0)), lambda: chance.gauss(1, 0.02)
    target = {n: one * (gpu(Step(1, 0, 0, n - 1)) / one) ** power * noise() for n in sizes}
    passes = {n: gpu(Step(n, 1, 0)) - gpu(Step(n, 0, 0)) for n in sizes[:9]}
    profile = Profile.of(target, {n: time * slowness * noise() for n, time in passes.items()})
    return profile._replace(unit=0.9 * profile.unit)  # it has no logits


class Service:
    def __init__(self, machine, seed=0, pinned=None, profile=None):
        self.machine, self.pinned = (MACHINES | WITH_WHOLE_GRAPHS)[machine], pinned
        graphs = GRAPHS._replace(mixed=GRAPHS.decode) if machine in WITH_WHOLE_GRAPHS else GRAPHS
        self.random = random.Random(seed)
        profile = profile or roughly_timed(lambda step: self.machine(step)[0], seed)
        self.regimes = Regimes(lambda: Budget(SIZES, graphs, profile, graphs.decode))
        self.rivals = 0  # other processes that take turns on the GPU
        self.with_grammars = 0  # the share of the requests
        self.mask_ms = 0.1  # on the CPU, for each of their rows
        self.filter_ms = 0  # on the GPU, for each row of logits
        self.is_erratic = False  # as real text is, of which a few steps accept most
        self.context = 0  # tokens of each request
        self.stalls = 0.001  # the share of steps that the CPU holds up
        self.verified, self.accepted = [0] * 64, [0] * 64
        self.left, self.nodes = [], 0  # each request's tokens to come, and the drafts that it has
        self.in_flight = deque()
        self.cpu = self.gpu = self.result = 0.0  # the times at which each was last free

    @property
    def budget(self):
        return self.regimes.budget

    def run(self, seconds, users, traffic, prompt=40):
        """The throughput, and the estimated speed-up."""
        start, tokens, payoff = self.result, 0, self.budget.payoff
        payoff.seconds = payoff.plain_seconds = 0
        while self.result < start + seconds:
            self._launch(users, TRAFFIC[traffic], prompt)
            if len(self.in_flight) == 2:
                step, gained, prefills, regime, counts, done = self.in_flight.popleft()
                self.cpu = max(self.cpu, done)
                took, self.result, tokens = self.cpu - self.result, self.cpu, tokens + gained
                if self.pinned is None:
                    self.regimes.count(regime, *counts)
                    self.regimes.observe(regime, step, took, gained, prefills)
        return tokens / (
            self.result - start
        ), payoff.seconds and payoff.plain_seconds / payoff.seconds

    def ramp(self, seconds, users, traffic):
        """From an idle server, the users join one after another."""
        self.left = []
        for part in range(1, 33):
            self.run(seconds / 32, math.ceil(users * part / 32), traffic)

    def _launch(self, users, lengths, prompt):
        requests, rung, gained = len(self.left), SIZES.index(self.nodes), 0
        for index, left in enumerate(self.left):
            # One draw for all sizes, since a text that is easy at one is easy at the next.
            luck, tokens = self.random.random(), 1
            ease = self.random.expovariate(1) if self.is_erratic else 1
            for each in range(rung):
                wins = int(ease * (lengths[each + 1] - lengths[each]) + luck)
                self.verified[SIZES[each] + 1] += 1
                self.accepted[SIZES[each + 1]] += wins
                tokens += wins
            self.left[index] -= tokens
            gained += min(left, tokens)
        arrivals = max(0, min(users - requests, 8192 // prompt))
        self.left = [left for left in self.left if left > 0]
        self.left += [self.random.randint(130, 250) for _ in range(arrivals)]
        regime = self.regimes.enter(
            round(self.with_grammars * users), users * bool(self.filter_ms), users
        )
        nodes = self.budget.choose(requests + arrivals, 63) if self.pinned is None else self.pinned
        step = Step(requests, nodes, requests * self.nodes, arrivals * prompt)
        gpu, cpu = (ms / 1000 * self.random.gauss(1, 0.03) for ms in self.machine(step))
        # Qwen3-8B's KV is read at 3 TB/s, until the products take longer. DFlash has 5 layers.
        attention = max(1, (self.nodes + 1) / 28) + 5 / 36 * (nodes > 0)
        gpu += requests * self.context * 147e3 / 3e12 * attention
        step = step._replace(context=requests * self.context)
        cpu += self.with_grammars * (requests + step.drafts) * self.mask_ms / 1000
        gpu += (requests + step.drafts) * self.filter_ms / 1000
        gpu *= 1 + self.rivals * self.random.uniform(0.5, 1.5)
        cpu += 0.05 * (self.random.random() < self.stalls)
        self.gpu = max(max(self.gpu, self.cpu) + gpu, self.cpu + cpu)
        self.cpu, self.nodes = self.cpu + cpu, nodes
        counts = (self.verified.copy(), self.accepted.copy())
        self.in_flight.append((step, gained, arrivals, regime, counts, self.gpu))
