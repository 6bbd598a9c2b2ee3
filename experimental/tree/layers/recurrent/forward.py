"""A `Pass` takes a batch through each recurrent layer, between its projections."""

from typing import NamedTuple

from torch import Tensor

from ...trees import Trees
from ..rows import TreeRows
from .advance import advance
from .convolve import convolve
from .kda import scan_kda
from .scan import scan
from .sequences import Sequences
from .tensors import Convolution, Recurrence
from .windows import move_windows


class Pass(NamedTuple):
    """The layers of one KV group share this in a forward pass."""

    trees: Trees
    rows: TreeRows
    taps: Tensor  # from `list_taps`
    sequences: Sequences | None  # None leaves the requests that have no tree to vLLM

    def convolve(self, layer: Convolution, inputs: Tensor) -> Tensor:
        mixed = convolve(inputs, layer, self.taps, self.trees)
        if self.sequences:
            move_windows(inputs, layer, self.sequences, self.trees)
        return mixed

    def recur(
        self, layer: Recurrence, mixed: Tensor, times: Tensor, steps: Tensor | None, out: Tensor
    ) -> None:
        if layer.is_kda:
            assert steps is not None and not self.sequences
            scan_kda(mixed, times, steps, out, layer, self.rows, self.trees)
            return
        scan(mixed, times, steps, out, layer, self.rows, self.trees)
        if self.sequences:
            advance(mixed, times, steps, out, layer, self.sequences, self.trees)
