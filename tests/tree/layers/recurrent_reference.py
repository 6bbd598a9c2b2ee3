"""Random recurrent layers, and what they give when each path runs on its own, in float64."""

import torch
from torch.nn import functional

from graft.experimental.tree.layers.recurrent.tensors import Convolution, Recurrence, Rule


class Layer:
    """`kind` is delta, kda, bounded (KDA), mamba or convolution. Windows and states share pages."""

    def __init__(self, kind, shape, blocks, trees, dtype, device):
        key_heads, heads, key_size, value_size = shape
        if is_kda := kind in ("kda", "bounded"):
            key_heads, value_size = heads, key_size
        self.times = heads * (key_size if is_kda else 1)
        keys, values, rows = key_heads * key_size, heads * value_size, trees.parents.numel()
        self.channels, self.heads, self.kind = 2 * keys + values, heads, kind
        width = 3 if kind == "convolution" else 4

        def random(*size, dtype=dtype):
            return torch.randn(size).to(device, dtype)

        def paged(*size, dtype=dtype):
            return random(blocks, 2, *size, dtype=dtype)[:, 0]

        self.convolution = Convolution(
            weight=random(self.channels, width) / 2,
            bias=random(self.channels) if kind == "mamba" else None,
            has_silu=kind != "convolution",
            windows=paged(width - 2 + trees.size, self.channels),
            spare=random(len(trees.parents), self.channels),
        )
        self.recurrence = None
        if kind == "convolution":
            return
        rates, skip = random(heads, dtype=torch.float32) - 1, None
        rule = Rule(True, key_heads, queries=0, keys=keys, values=2 * keys, step_scale=2.0 - is_kda)
        if kind == "mamba":
            rule = Rule(False, key_heads, queries=values + keys, keys=values, values=0)
            rates, skip = -rates.exp(), random(heads)
        states = paged(heads, value_size, key_size, dtype=torch.float32)
        gates = random(rows, heads, self.times // heads + 1, dtype=torch.float32)
        bound = -5.0 if kind == "bounded" else None
        self.recurrence = Recurrence(rule, states, rates, random(self.times), skip, gates, bound)

    def memory(self, block):
        """The block's window and state, as `step` takes them."""
        window = self.convolution.windows[block, : self.convolution.weight.shape[1] - 1]
        state = self.recurrence.states[block] if self.recurrence else window[:0]
        return window.double(), state.double()

    def step(self, memory, row):
        """One token: the new memory, and the output. A row is the inputs, times and steps."""
        (window, state), layer = memory, self.convolution
        inputs, times, steps = row.double().split([self.channels, self.times, self.heads])
        window = torch.cat([window, inputs[None]])
        mixed = (window * layer.weight.T).sum(0) + (0 if layer.bias is None else layer.bias)
        if self.recurrence is None:
            return (window[1:], state), mixed
        state, out = self._recur(state, functional.silu(mixed), times, steps)
        return (window[1:], state), out.flatten()

    def _recur(self, state, mixed, times, steps):
        rule, _, rates, time_bias, skip, _, bound = self.recurrence
        heads, value_size, key_size = state.shape
        query, key = (
            mixed[first : first + rule.key_heads * key_size]
            .view(-1, key_size)
            .repeat_interleave(heads // rule.key_heads, 0)
            for first in (rule.queries, rule.keys)
        )
        value = mixed[rule.values : rule.values + heads * value_size].view(heads, -1)
        time = functional.softplus(times + time_bias)
        if not rule.is_delta:
            state = state * (rates * time).exp()[:, None, None]
            state = state + torch.einsum("h,hv,hk->hvk", time, value, key)
            return state, torch.einsum("hvk,hk->hv", state, query) + skip[:, None] * value
        query, key = (each / (each.square().sum(1, True) + 1e-6).sqrt() for each in (query, key))
        rates, raw = rates.exp()[:, None], (times + time_bias).view(heads, -1)
        log_decay = bound * (rates * raw).sigmoid() if bound else -rates * time.view(heads, -1)
        state = state * log_decay.exp()[:, None]
        error = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("h,hv,hk->hvk", rule.step_scale * steps.sigmoid(), error, key)
        return state, torch.einsum("hvk,hk->hv", state, query) / key_size**0.5
