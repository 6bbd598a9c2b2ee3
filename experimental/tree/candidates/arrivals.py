"""A new request's slot is prepared only once a step drafts, which spares the steps that do not."""

from typing import NamedTuple

from torch import Tensor

from ..trees import Trees


class Arrival(NamedTuple):
    slot: int
    temperature: float  # at which to rank its candidates
    owner: int  # of its masks, and with --memory of its answer
    seed: int = 0


class Arrivals:
    def __init__(self, trees: Trees, temperatures: Tensor) -> None:
        """`temperatures` is the drafter's input, [max_num_reqs]."""
        self.trees, self.temperatures = trees, temperatures
        self.waiting: dict[int, Arrival] = {}  # by slot
        self.own_temperatures: dict[int, float] = {}  # by slot
        self.is_chain = False

    def add(self, arrival: Arrival) -> None:
        self.waiting[arrival.slot] = arrival

    def take(self, is_chain: bool) -> list[Arrival]:
        """The temperatures are updated too. A chain is drafted greedily, as vLLM does it."""
        arrivals, self.waiting = list(self.waiting.values()), {}
        changed = {each.slot: each.temperature for each in arrivals}
        self.own_temperatures |= changed
        if is_chain != self.is_chain:
            self.is_chain, changed = is_chain, self.own_temperatures
            self.trees.is_chain.fill_(is_chain)
        for slot, temperature in changed.items():
            self.temperatures[slot].fill_(0 if is_chain else temperature)
        return arrivals
