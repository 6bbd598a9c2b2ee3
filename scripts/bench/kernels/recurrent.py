"""This module times the three stages of one recurrent layer."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import PositiveInt

from graft.experimental.tree.layers.recurrent.commit import Stack, commit
from graft.experimental.tree.layers.recurrent.convolve import convolve, list_taps
from graft.experimental.tree.layers.recurrent.scan import scan
from graft.experimental.tree.layers.recurrent.tensors import Convolution, Recurrence, Rule
from scripts.bench.kernels.batch import placed, random
from scripts.bench.kernels.timer import microseconds_a_call

# The rule, and the heads, value size and key size of a state.
_MIXERS = {
    "Qwen3.5": (Rule(True, 16, queries=0, keys=2048, values=4096), (32, 128, 128)),
    "Nemotron-H": (Rule(False, 8, queries=9216, keys=8192, values=0), (128, 64, 128)),
}
_LAYERS, _DEPTH, _ACCEPTED = 24, 8, 4


def measure(
    model: Literal["Qwen3.5", "Nemotron-H"], batch: PositiveInt, rows: PositiveInt
) -> dict[str, float]:
    rule, (heads, value_size, key_size) = _MIXERS[model]
    channels, tokens = heads * value_size + 2 * rule.key_heads * key_size, batch * rows
    table = torch.arange(1, batch + 1, dtype=torch.int32)[:, None]
    places, trees = placed(rows, _DEPTH, table, context=100)
    places = places._replace(block_size=1024)
    trees.paths[:] = torch.arange(_DEPTH + 1)
    layers = []
    for _ in range(_LAYERS):
        windows, spare = random(batch + 1, rows + 2, channels), random(batch, channels)
        states, gates = torch.randn(batch + 1, *_MIXERS[model][1]), torch.zeros(tokens, heads, 2)
        recurrence = Recurrence(rule, states, -torch.rand(heads), random(heads), None, gates)
        layers.append((Convolution(random(channels, 4), None, True, windows, spare), recurrence))
    (stack,) = Stack.all_of([(*layer, table) for layer in layers])
    inputs, times = random(tokens, channels), random(tokens, heads)
    outputs = (times, times if rule.is_delta else None, random(tokens, heads, value_size))
    paths = (places.query_start_loc, places.seq_lens, torch.full_like(places.seq_lens, _ACCEPTED))
    taps = list_taps(places, trees, 4)
    stages: dict[str, Callable[[int], object]] = {
        "convolve": lambda layer: convolve(inputs, layers[layer][0], taps, trees),
        "scan": lambda layer: scan(inputs, *outputs, layers[layer][1], places, trees),
    }
    took = {stage: microseconds_a_call(work, _LAYERS) for stage, work in stages.items()}
    whole = microseconds_a_call(lambda _: commit(stack, *paths, places.block_size, trees), 4)
    return took | {"commit": whole / _LAYERS}
