"""This module times the stages of a tree that are not layers, at Qwen3-8B's shape."""

import torch
from pydantic import PositiveInt
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.tree.builders.calibration import Calibration, Evidence, learn
from graft.experimental.tree.builders.tuned_kernel import Scratch, build_tuned
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.candidates.lookup import Lookup, remember
from graft.experimental.tree.candidates.shortlist import shortlist
from graft.experimental.tree.layers.attention.cache import CacheTable, compact_cache
from graft.experimental.tree.noise import Noise
from graft.experimental.tree.sizing.tally import tally
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.compact import compact_rows
from graft.experimental.tree.verify.walk import walk
from scripts.bench.kernels.batch import PAGE, kv_caches
from scripts.bench.kernels.timer import microseconds_a_call

_LAYERS, _VOCABULARY = 36, 151936


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def measure(nodes: PositiveInt, temperature: float, accepted: PositiveInt = 6) -> dict[str, float]:
    """The batch is one request, whose accepted path all has to move."""
    device, depth, context = torch.empty(0).device, 15, 1024
    trees, lookup = Trees.allocate(1, nodes, 31, device), Lookup.allocate(1, 1 << 15, device)
    calibration, evidence = Calibration.prior(device), Evidence.like(trees)
    idx_mapping, starts, length = (
        torch.zeros(1, dtype=torch.long),
        _ints(0, nodes + 1),
        _ints(accepted),
    )
    noise = Noise(gumbel_noised_argmax, torch.full([1], temperature), idx_mapping, False)
    text, total = torch.randint(50, (1, context), dtype=torch.int32), _ints(context)
    logits = 4 * torch.randn(nodes + 1, _VOCABULARY, dtype=torch.bfloat16)
    positions, expanded_idx_mapping = torch.arange(nodes + 1), idx_mapping.repeat(depth)
    lists = (logits[:depth], 32, expanded_idx_mapping, positions, noise)
    choices = Choices(*(part[None] for part in shortlist(*lists)))
    state = (lookup, calibration, noise.temperatures, evidence, Scratch.like(trees), trees)
    layers = kv_caches(_LAYERS, nodes // PAGE + 1)  # the table holds only their addresses
    caches = CacheTable.of([(cache, 0) for cache in layers])
    hidden = list(torch.randn(5, nodes + 1, 4096, dtype=torch.bfloat16))
    counts = torch.zeros(2, nodes + 1, dtype=torch.long)

    def learn_and_remember(call: int) -> None:
        lookup.lengths.fill_(context - accepted)
        learn(calibration, evidence, lookup, total, idx_mapping, idx_mapping, length, trees)
        remember(lookup, text, total, idx_mapping, length)

    def compact(call: int) -> None:
        compact_cache(caches, positions[None], starts, idx_mapping, length, trees)
        compact_rows(hidden, starts, idx_mapping, length, trees)
        tally(counts, starts, idx_mapping, length, trees)

    remember(lookup, text, total, idx_mapping, length)
    stages = {
        "shortlist": microseconds_a_call(lambda _: shortlist(*lists)),
        "build": microseconds_a_call(
            lambda _: build_tuned(choices, None, *state, idx_mapping, nodes)
        ),
    }
    depths = positions % (depth + 1)  # nodes at every depth that the drafter reaches
    stages["walk"] = microseconds_a_call(
        lambda _: walk(logits, depths, starts, idx_mapping, trees, noise)
    )
    trees.paths[0, :accepted] = 2 * torch.arange(accepted)
    stages["compact"] = microseconds_a_call(compact)
    stages["learn"] = microseconds_a_call(learn_and_remember)
    return stages | {"total": sum(stages.values())}
