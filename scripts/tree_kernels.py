"""The tree's kernels alone, at Qwen3-8B's shape, on random data. Needs a GPU."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from graft.experimental.tree.builders.calibration import Calibration, Evidence, learn
from graft.experimental.tree.builders.tuned_kernel import Scratch, build_tuned
from graft.experimental.tree.candidates.lookup import Lookup, remember
from graft.experimental.tree.candidates.shortlist import shortlist
from graft.experimental.tree.layers.attention.cache import CacheTable, compact_cache, compact_rows
from graft.experimental.tree.layers.attention.kernel import tree_attention
from graft.experimental.tree.sizing.tally import tally
from graft.experimental.tree.trees import Choices, Trees
from graft.experimental.tree.verify.place import place
from graft.experimental.tree.verify.walk import Noise, walk
from scripts.lib.graph_timer import microseconds_a_call

SHAPES = [
    (1, 32, 1024),
    (1, 64, 1024),
    (1, 64, 16384),
    (1, 128, 16384),
    (8, 32, 1024),
    (8, 32, 16384),
    (8, 128, 1024),
    (32, 8, 1024),
    (64, 4, 1024),
]
_HEADS, _KV_HEADS, _HEAD, _PAGE, _LAYERS, _VOCABULARY = 32, 8, 128, 16, 36, 151936
_COLD_BYTES = 150 << 20  # past L2, as each layer's KV is in a real step
_FLASH_SPLITS = 32  # vLLM's, in a CUDA graph


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _caches(count: int, blocks: int) -> Tensor:
    size = (count, blocks, _PAGE, _KV_HEADS, 2 * _HEAD)
    return torch.randn(size, dtype=torch.bfloat16).transpose(2, 3)


class AttentionCase:
    def __init__(self, batch: int, rows: int, context: int) -> None:
        self.rows, self.length, pages = rows, context + rows, (context + rows) // _PAGE + 1
        layer_bytes = batch * self.length * _KV_HEADS * _HEAD * 4
        self.caches = _caches(-(-_COLD_BYTES // layer_bytes), batch * pages)
        self.table = torch.randperm(batch * pages).view(batch, pages).int()
        self.query = torch.randn(batch * rows, _HEADS, _HEAD, dtype=torch.bfloat16)
        self.output = torch.empty_like(self.query)
        self.starts = _ints(*range(0, batch * rows + 1, rows))
        self.lengths = _ints(*[self.length] * batch)
        self.trees = Trees.allocate(batch, max(63, rows - 1), rows, self.query.device)
        self.trees.parents[:, 1:] = torch.arange(self.trees.size - 1)  # a chain, so that both agree
        ids = torch.ones(batch * rows, dtype=torch.int32)
        place(ids, ids.long(), self.starts, torch.arange(batch), 0 * self.lengths, self.trees)
        self.plan = get_scheduler_metadata(
            *(batch, rows, self.length, _HEADS, _KV_HEADS, _HEAD, self.lengths),
            cu_seqlens_q=self.starts,
            page_size=_PAGE,
            causal=True,
            num_splits=_FLASH_SPLITS,
        )

    def ours(self, call: int) -> None:
        cache = self.caches[call % len(self.caches)]
        batch = (self.table, self.starts, self.lengths, self.trees)
        tree_attention(
            self.query, cache, self.output, *batch, scale=_HEAD**-0.5, max_rows=self.rows
        )

    def flash(self, call: int) -> None:
        keys, values = self.caches[call % len(self.caches)].transpose(1, 2).split(_HEAD, -1)
        flash_attn_varlen_func(
            *(self.query, keys, values, self.rows, self.starts, self.length),
            seqused_k=self.lengths,
            causal=True,
            block_table=self.table,
            out=self.output,
            scheduler_metadata=self.plan,
            num_splits=_FLASH_SPLITS,
            fa_version=3,
        )

    def time(self, attend: Callable[[int], None]) -> float:
        return microseconds_a_call(attend, max(4, len(self.caches)))


def attention_row(batch: int, rows: int, context: int) -> dict[str, Any]:
    case = AttentionCase(batch, rows, context)
    ours, ours_output = case.time(case.ours), case.output.clone()
    flash = case.time(case.flash)
    torch.testing.assert_close(ours_output, case.output, atol=0.02, rtol=0.02)
    shape = {"batch": batch, "rows": rows, "context": context}
    return shape | {"tree us": ours, "FA3 us": flash, "ratio": ours / flash}


def stages_row(nodes: int, temperature: float, accepted: int = 6) -> dict[str, Any]:
    """Microseconds for one request, whose accepted path all has to move."""
    device, depth, context = torch.device("cuda"), 15, 1024
    trees, lookup = Trees.allocate(1, nodes, 31, device), Lookup.allocate(1, 1 << 15, device)
    calibration, evidence = Calibration.prior(device), Evidence.like(trees)
    slots, starts, length = torch.zeros(1, dtype=torch.long), _ints(0, nodes + 1), _ints(accepted)
    noise = Noise(gumbel_noised_argmax, torch.full([1], temperature), slots, False)
    text, total = torch.randint(50, (1, context), dtype=torch.int32), _ints(context)
    logits = 4 * torch.randn(nodes + 1, _VOCABULARY, dtype=torch.bfloat16)
    positions, row_slots = torch.arange(nodes + 1), slots.repeat(depth)
    lists = (logits[:depth], 32, row_slots, positions, noise)
    choices = Choices(*(part[None] for part in shortlist(*lists)))
    state = (lookup, calibration, noise.temperatures, evidence, Scratch.like(trees), trees)
    caches = CacheTable.of([(cache, 0) for cache in _caches(_LAYERS, nodes // _PAGE + 1)])
    hidden = list(torch.randn(5, nodes + 1, 4096, dtype=torch.bfloat16))
    counts = torch.zeros(2, nodes + 1, dtype=torch.long)

    def learn_and_remember(call: int) -> None:
        lookup.lengths.fill_(context - accepted)
        learn(calibration, evidence, lookup, total, slots, slots, length, trees)
        remember(lookup, text, total, slots, length)

    def compact(call: int) -> None:
        compact_cache(caches, positions[None], starts, slots, length, trees)
        compact_rows(hidden, starts, slots, length, trees)
        tally(counts, starts, slots, length, trees)

    remember(lookup, text, total, slots, length)
    stages = {
        "shortlist": microseconds_a_call(lambda _: shortlist(*lists)),
        "build": microseconds_a_call(lambda _: build_tuned(choices, None, *state, slots, nodes)),
    }
    depths = positions % (depth + 1)  # nodes at every depth that the drafter reaches
    stages["walk"] = microseconds_a_call(
        lambda _: walk(logits, depths, starts, slots, trees, noise)
    )
    trees.paths[0, :accepted] = 2 * torch.arange(accepted)
    stages["compact"] = microseconds_a_call(compact)
    stages["learn"] = microseconds_a_call(learn_and_remember)
    return {"nodes": nodes, "temperature": temperature, **stages, "total us": sum(stages.values())}


def measure() -> dict[str, list[dict[str, Any]]]:
    with torch.device("cuda"):
        return {
            "tree attention": [attention_row(*shape) for shape in SHAPES],
            "stages of a tree": [stages_row(n, t) for n in (63, 127) for t in (0.0, 1.0)],
        }


if __name__ == "__main__":
    print(json.dumps(measure()))
