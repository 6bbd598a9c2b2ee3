"""A mixer describes one of vLLM's recurrent layers in the terms of the tree kernels.

Mirrors vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention._forward_core
Mirrors vllm.model_executor.layers.mamba.mamba_mixer2.MambaMixer2.conv_ssm_forward
Mirrors vllm.model_executor.layers.mamba.short_conv.ShortConv.forward_cuda
"""  # noqa: E501

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from ....layers.recurrent.forward import Pass
from ....layers.recurrent.tensors import Convolution, Recurrence, Rule

_SILU = ("silu", "swish")


class Mixer(ABC):
    """A mixer is made with its layer, so that vLLM counts its buffers before it sizes the cache."""

    convolution: Convolution
    recurrence: Recurrence | None = None
    decays_by_channel = False

    def __init__(self, layer: MambaBase, config: VllmConfig) -> None:
        self.layer: Any = layer
        limits, size = config.scheduler_config, config.num_speculative_tokens + 1
        rows = min(limits.max_num_batched_tokens, limits.max_num_seqs * size)
        (_, channels), *state = layer.get_state_shape()
        zeros = next(layer.parameters()).new_zeros
        self.spare = zeros(rows // size, channels, dtype=layer.get_state_dtype()[0])
        heads, _, key_size = state[0] if state else (0, 0, 0)
        decays = key_size if self.decays_by_channel else 1
        self.gates = zeros(rows, heads, decays + 1, dtype=torch.float32)

    @abstractmethod
    def bind(self) -> None:
        """The mixer takes the layer's weights and its cache."""

    @abstractmethod
    def run(self, batch: Pass, *tensors: Any) -> None:
        """The tensors are the batch's rows of those that `run_stock` takes."""

    @abstractmethod
    def run_stock(self, *tensors: Tensor) -> None:
        """The tensors have a row for each token, and the last is the output."""

    def _convolution(self, linear: Any, has_silu: bool) -> Convolution:
        weight = linear.weight.data.squeeze(1)
        return Convolution(weight, linear.bias, has_silu, self.layer.kv_cache[0], self.spare)


class GatedDeltaNet(Mixer):
    layer: QwenGatedDeltaNetAttention
    recurrence: Recurrence

    def bind(self) -> None:
        layer = self.layer
        heads = layer.num_k_heads // layer.tp_size
        keys = heads * layer.head_k_dim
        rule = Rule(True, heads, queries=0, keys=keys, values=2 * keys, step_scale=layer.beta_scale)
        self.convolution = self._convolution(layer.conv1d, layer.activation in _SILU)
        self.recurrence = Recurrence(
            rule, layer.kv_cache[1], layer.A_log, layer.dt_bias, None, self.gates
        )

    def run(self, batch: Pass, *tensors: Tensor) -> None:
        inputs, steps, times, out = tensors
        mixed = batch.convolve(self.convolution, inputs)
        batch.recur(self.recurrence, mixed, times, steps, out)

    def run_stock(self, *tensors: Tensor) -> None:
        self.layer._forward_core(*tensors)


class Mamba2(Mixer):
    layer: MambaMixer2
    recurrence: Recurrence

    def bind(self) -> None:
        layer = self.layer
        groups, keys = layer.n_groups // layer.tp_size, layer.tped_intermediate_size
        rule = Rule(
            False, groups, queries=keys + groups * layer.ssm_state_size, keys=keys, values=0
        )
        self.convolution = self._convolution(layer.conv1d, layer.activation in _SILU)
        self.recurrence = Recurrence(
            rule, layer.kv_cache[1], layer.A, layer.dt_bias, layer.D, self.gates
        )

    def run(self, batch: Pass, *tensors: Tensor) -> None:
        (projected, out), layer = tensors, self.layer
        widths = [layer.tped_conv_size, layer.tped_dt_size]  # after the gate, if that is there
        inputs, times = projected[:, -sum(widths) :].split(widths, 1)
        mixed = batch.convolve(self.convolution, inputs)
        batch.recur(self.recurrence, mixed, times, None, out)

    def run_stock(self, *tensors: Tensor) -> None:
        self.layer.conv_ssm_forward(*tensors)


class ShortConvolution(Mixer):
    layer: ShortConv

    def bind(self) -> None:
        self.convolution = self._convolution(self.layer.conv, has_silu=False)

    def run(self, batch: Pass, *tensors: Tensor) -> None:
        hidden, out = tensors
        in_gate, out_gate, values = self.layer.in_proj(hidden)[0].chunk(3, 1)
        mixed = batch.convolve(self.convolution, in_gate * values)
        out.copy_(self.layer.out_proj(out_gate * mixed)[0])

    def run_stock(self, *tensors: Tensor) -> None:
        self.layer.forward_cuda(*tensors)


# By exact type, since a subclass may compute something else.
MIXERS: dict[type, type[Mixer]] = {
    QwenGatedDeltaNetAttention: GatedDeltaNet,
    OlmoHybridGatedDeltaNetAttention: GatedDeltaNet,
    MambaMixer2: Mamba2,
    ShortConv: ShortConvolution,
}
