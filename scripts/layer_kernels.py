"""The tree kernels of MLA and recurrent layers alone, on random data. Needs a Hopper GPU.

MLA has DeepSeek-V3's shape on one rank of eight, beside stock vLLM's causal kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from graft.experimental.tree.adapters.layers.mla.flash import FlashContexts
from graft.experimental.tree.layers.attention.kernel import tree_attention
from graft.experimental.tree.layers.recurrent.commit import Stack, commit
from graft.experimental.tree.layers.recurrent.convolve import convolve
from graft.experimental.tree.layers.recurrent.scan import scan
from graft.experimental.tree.layers.recurrent.tensors import Convolution, Recurrence, Rule
from graft.experimental.tree.layers.rows import TreeRows
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place
from scripts.lib.graph_timer import microseconds_a_call

LATENT_SHAPES = [(b, rows, n) for n in (1000, 32000) for b in (1, 8) for rows in (8, 16)]
RECURRENT_SHAPES = [(1, 32), (1, 64), (8, 16)]
# The rule, and the heads, value size and key size of a state.
MIXERS = {
    "Qwen3.5": (Rule(True, 16, queries=0, keys=2048, values=4096), (32, 128, 128)),
    "Nemotron-H": (Rule(False, 8, queries=9216, keys=8192, values=0), (128, 64, 128)),
}
_HEADS, _LATENT, _TAIL, _PAGE, _SCALE = 16, 512, 64, 16, 0.07
_FLASH_SPLITS = 32  # vLLM's, in a CUDA graph
_COLD_BYTES, _LAYERS, _DEPTH, _ACCEPTED = 150 << 20, 24, 8, 4


def _random(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16)


def _placed(batch: int, rows: int, depth: int, table: Tensor, context: int) -> tuple[Any, Trees]:
    """The first nodes of each tree are a chain of that depth, and the rest branch off it."""
    trees = Trees.allocate(batch, rows - 1, depth, table.device)
    trees.parents[:, 1:] = torch.arange(rows - 1) % depth
    starts = torch.arange(0, batch * rows + 1, rows, dtype=torch.int32)
    ids, lengths = starts.new_ones(batch * rows), starts.new_full([batch], context + rows)
    place(ids, ids.long(), starts, torch.arange(batch), 0 * lengths, trees)
    return TreeRows(starts, lengths, table, _PAGE, rows), trees


class LatentCase:
    def __init__(self, batch: int, rows: int, context: int) -> None:
        pages, width = (context + rows) // _PAGE + 1, _LATENT + _TAIL
        layers = min(60, -(-_COLD_BYTES // (2 * batch * context * width)))
        self.caches = _random(layers, batch * pages, _PAGE, width)
        table = torch.randperm(batch * pages).view(batch, pages).int()
        self.rows, self.trees = _placed(batch, rows, rows, table, context)  # chains: both agree
        self.query, self.tail = _random(batch * rows, _HEADS, width).split([_LATENT, _TAIL], 2)
        self.output = self.query.new_empty(self.query.shape)
        self.contexts = FlashContexts(self.rows, self.query, self.tail, self.caches[0])
        self.schedule = get_scheduler_metadata(
            *(batch, rows, context + rows, _HEADS, 1, _TAIL, self.rows.lengths),
            headdim_v=_LATENT,
            cu_seqlens_q=self.rows.starts,
            page_size=_PAGE,
            causal=True,
            num_splits=_FLASH_SPLITS,
        )

    def portable(self, cache: Tensor, prior: Tensor | None = None) -> None:
        batch = (self.rows.block_table, self.rows.starts, self.rows.lengths, self.trees)
        tensors = (self.query, cache[:, None], self.output)
        tree_attention(*tensors, *batch, scale=_SCALE, tail=self.tail, prior=prior)

    def ours(self, cache: Tensor) -> None:
        prior = self.contexts.attend(self.query, self.tail, cache, self.output, _SCALE)
        self.portable(cache, prior)

    def stock(self, cache: Tensor) -> None:
        latents, tails = cache[:, :, None].split([_LATENT, _TAIL], 3)
        flash_attn_varlen_func(
            *(self.tail, tails, latents, self.rows.most, self.rows.starts, self.contexts.longest),
            q_v=self.query,
            seqused_k=self.rows.lengths,
            block_table=self.rows.block_table,
            softmax_scale=_SCALE,
            causal=True,
            out=self.output,
            scheduler_metadata=self.schedule,
            num_splits=_FLASH_SPLITS,
            fa_version=3,
        )

    def time(self, attend: Callable[[Tensor], None]) -> float:
        layers = len(self.caches)
        return microseconds_a_call(lambda call: attend(self.caches[call % layers]), 4 * layers)


def latent_row(batch: int, rows: int, context: int) -> dict[str, Any]:
    case = LatentCase(batch, rows, context)
    stock, expected = case.time(case.stock), case.output.clone()
    row: dict[str, Any] = {"batch": batch, "rows": rows, "context": context, "stock us": stock}
    for name, attend in {"tree": case.ours, "portable": case.portable}.items():
        row[f"{name} us"] = took = case.time(attend)
        row[f"{name} / stock"] = took / stock
        torch.testing.assert_close(case.output, expected, atol=0.02, rtol=0.02)
    return row


def recurrent_row(name: str, batch: int, rows: int) -> dict[str, Any]:
    """Microseconds for one layer."""
    rule, (heads, value_size, key_size) = MIXERS[name]
    channels, tokens = heads * value_size + 2 * rule.key_heads * key_size, batch * rows
    table = torch.arange(1, batch + 1, dtype=torch.int32)[:, None]
    places, trees = _placed(batch, rows, _DEPTH, table, context=100)
    places = places._replace(block_size=1024)
    trees.paths[:] = torch.arange(_DEPTH + 1)
    layers = []
    for _ in range(_LAYERS):
        windows, spare = _random(batch + 1, rows + 2, channels), _random(batch, channels)
        states, gates = torch.randn(batch + 1, *MIXERS[name][1]), torch.zeros(tokens, heads, 2)
        recurrence = Recurrence(rule, states, -torch.rand(heads), _random(heads), None, gates)
        layers.append((Convolution(_random(channels, 4), None, True, windows, spare), recurrence))
    (stack,) = Stack.all_of([(*layer, table) for layer in layers])
    inputs, times = _random(tokens, channels), _random(tokens, heads)
    outputs = (times, times if rule.is_delta else None, _random(tokens, heads, value_size))
    paths = (places.starts, places.lengths, torch.full_like(places.lengths, _ACCEPTED))
    stages: dict[str, Callable[[int], object]] = {
        "convolve": lambda layer: convolve(inputs, layers[layer][0], places, trees),
        "scan": lambda layer: scan(inputs, *outputs, layers[layer][1], places, trees),
    }
    took = {stage: microseconds_a_call(work, _LAYERS) for stage, work in stages.items()}
    whole = microseconds_a_call(lambda _: commit(stack, *paths, places.block_size, trees), 4)
    return {"model": name, "batch": batch, "rows": rows} | took | {"commit": whole / _LAYERS}


def main() -> None:
    with torch.device("cuda"):
        latent = [latent_row(*shape) for shape in LATENT_SHAPES]
        recurrent = [recurrent_row(name, *shape) for name in MIXERS for shape in RECURRENT_SHAPES]
    for table in (latent, recurrent):
        print(tabulate(table, "keys", "github", floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
