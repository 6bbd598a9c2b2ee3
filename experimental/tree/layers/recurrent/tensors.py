"""The recurrent kernels know a layer by these tuples.

Throughout, W is the width of the layer's convolution, and a channel is one column of its input.
"""

from typing import NamedTuple

from torch import Tensor


class Convolution(NamedTuple):
    weight: Tensor  # [channels, W]
    bias: Tensor | None
    has_silu: bool
    # [blocks, W - 1 + N, channels]: a request's last W - 1 inputs, then those of nodes 0 to N - 1
    windows: Tensor
    # [full trees, channels]: the input of node N, by the tree's first row // (N + 1)
    spare: Tensor


class Rule(NamedTuple):
    """A head's state S takes in a token by this rule, with a decay and a step from the gates.

    S = decay * S + update * key, and the output is S * query. The update is step * value. Under the
    delta rule the keys and queries have unit length, and the value is first reduced by what the
    decayed S already holds for that key.
    """

    is_delta: bool
    key_heads: int
    # The first channel of each:
    queries: int
    keys: int
    values: int
    step_scale: float = 1.0


class Recurrence(NamedTuple):
    rule: Rule
    states: Tensor  # [blocks, heads, value size, key size]
    # [heads], of decay: their logarithms under the delta rule, or else their negatives
    rates: Tensor
    time_bias: Tensor  # [heads], or [heads * key size] with KDA
    skip: Tensor | None  # [heads]: the share of the value that goes straight to the output
    # [rows, heads, decays + 1]: each node's log-decays and step size, for the commit. KDA has a
    # decay for each channel of the keys, and the others have one.
    gates: Tensor
    least_log_decay: float | None = None  # if KDA's gate is a sigmoid, and not a softplus

    @property
    def is_kda(self) -> bool:
        return self.gates.shape[2] > 2
