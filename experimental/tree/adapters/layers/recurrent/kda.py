"""vLLM has three KDA layers, for Kimi Linear, Kimi K3 and GLM-5.3-Flash, which compute the same.

Mirrors vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention._forward
Mirrors vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention._forward
Mirrors vllm.models.glm5next.common.kda.Glm5NextLinearAttention._forward
Uses vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention
Uses vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention
Uses vllm.models.glm5next.common.kda.Glm5NextLinearAttention
"""  # noqa: E501

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase

from graft.errors import GraftError

from ....layers.recurrent.forward import Pass
from ....layers.recurrent.kda import MOST_ROWS
from ....layers.recurrent.tensors import Recurrence, Rule
from .mixers import Mixer


class Kda(Mixer):
    recurrence: Recurrence
    decays_by_channel = True

    def __init__(self, layer: MambaBase, config: VllmConfig) -> None:
        if config.num_speculative_tokens >= MOST_ROWS:
            raise GraftError(
                f"On KDA layers a tree has at most {MOST_ROWS - 1} nodes. Lower --nodes or "
                "--max-nodes."
            )
        super().__init__(layer, config)

    def bind(self) -> None:
        layer = self.layer
        keys = layer.local_projection_size
        rule = Rule(True, layer.local_num_heads, queries=0, keys=keys, values=2 * keys)
        self.convolution = self._convolution(layer.conv1d, has_silu=True)
        self.recurrence = Recurrence(
            rule, layer.kv_cache[1], layer.A_log, layer.dt_bias, None, self.gates, self._bound()
        )

    def run(self, batch: Pass, *tensors: Tensor) -> None:
        inputs, times, steps, out_gates, out = tensors
        mixed = batch.convolve(self.convolution, inputs)
        batch.recur(self.recurrence, mixed, times.flatten(1), steps, out)
        if self._includes_norm():
            out.copy_(self.layer.o_norm(out, out_gates))

    def run_stock(self, *tensors: Tensor) -> None:
        inputs, times, steps, out_gates, out = tensors
        self.layer._forward(
            inputs, g1=times[None], beta=steps[None], g2=out_gates, core_attn_out=out[None]
        )

    def _bound(self) -> float | None:
        return self.layer.gate_lower_bound

    def _includes_norm(self) -> bool:
        return True


class GlmKda(Kda):
    def _bound(self) -> float | None:
        return self.layer.kda_lower_bound

    def _includes_norm(self) -> bool:
        return self.layer._norm_in_forward


# By name, since their modules are slow to import.
KDA_MIXERS: dict[str, type[Mixer]] = {
    "Glm5NextLinearAttention": GlmKda,
    "KimiGatedDeltaNetAttention": Kda,
    "KimiK3DeltaAttention": Kda,
}
