"""stable_topk beside the kernel that stock vLLM's `auto` picks. Needs a GPU.

Times are medians of CUDA graph replays. A decode step's scores were just written, so one buffer
is reused and stays in L2 if it fits; --cold rotates buffers past L2's size. The prefill shape is
larger than L2 either way.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.v1.worker.workspace import init_workspace_manager

from graft.topk import stable_topk
from scripts.lib.graph_timer import microseconds_a_call

DECODE = [(1, 8192), (8, 32768), (8, 131072), (64, 8192), (64, 65536), (256, 32768)]
PREFILL = (2048, 32768)
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "random": lambda normal: normal,
    "tied": lambda normal: (4 * normal).round(),  # about 35 values
}
_CALLS, _COLD_BYTES = 20, 200 << 20

Select = Callable[[Tensor, Tensor | None, Tensor, Tensor], None]


@functools.cache
def _stock_selector() -> SparseIndexerTopk:
    init_workspace_manager(torch.device("cuda"))
    return SparseIndexerTopk("auto")


def stock(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    if starts is None:
        _stock_selector()(scores, ends.view(-1, 1), 1, out, out.shape[1], scores.shape[1])
    else:
        _stock_selector().forward_prefill(scores, starts, ends, out, out.shape[1])


def microseconds(select: Select, shape: tuple[int, int], k: int, kind: str, cold: bool) -> float:
    rows, length = shape
    torch.manual_seed(0)
    copies = min(2000, -(-_COLD_BYTES // (4 * rows * length))) if cold else 1
    buffers = SCORES[kind](torch.randn(copies, rows, length, device="cuda"))
    ends = torch.full((rows,), length, dtype=torch.int32, device="cuda")
    starts = torch.zeros_like(ends) if shape == PREFILL else None
    out = ends.new_empty(rows, k)

    return microseconds_a_call(
        lambda call: select(buffers[call % copies], starts, ends, out), max(_CALLS, copies)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold", action="store_true")
    args = parser.parse_args()
    shapes = [*DECODE, PREFILL]
    print("Microseconds: ours / stock (ratio). The last shape is a prefill.")
    print(f"{'':<14}", *(f"{f'{rows} x {length // 1024}k':>21}" for rows, length in shapes))
    decode_ratios = []
    for k in (512, 2048):
        for kind in SCORES:
            pairs = [
                [microseconds(select, shape, k, kind, args.cold) for select in (stable_topk, stock)]
                for shape in shapes
            ]
            cells = [f"{ours:.1f} / {theirs:.1f} ({ours / theirs:.2f})" for ours, theirs in pairs]
            print(f"{f'k={k} {kind}':<14}", *(f"{cell:>21}" for cell in cells), flush=True)
            decode_ratios += [ours / theirs for ours, theirs in pairs[:-1]]
    mean = statistics.geometric_mean(decode_ratios)
    print(f"Decode: geometric mean {mean:.2f}, worst {max(decode_ratios):.2f}")


if __name__ == "__main__":
    main()
