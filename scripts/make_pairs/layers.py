"""A Qwen3 decoder layer in plain torch. Parameters have the names that checkpoints give them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Config = dict[str, Any]  # a config.json


class KV(NamedTuple):
    keys: Tensor  # [batch, KV heads, tokens, head]
    values: Tensor


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def norm(config: Config, size: str = "hidden_size") -> nn.RMSNorm:
    return nn.RMSNorm(config[size], eps=config["rms_norm_eps"])


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.head = config["hidden_size"], config["head_dim"]
        self.theta = config["rope_parameters"]["rope_theta"]
        self.q_proj = linear(hidden, config["num_attention_heads"] * self.head)
        self.k_proj = linear(hidden, config["num_key_value_heads"] * self.head)
        self.v_proj = linear(hidden, config["num_key_value_heads"] * self.head)
        self.o_proj = linear(config["num_attention_heads"] * self.head, hidden)
        self.q_norm, self.k_norm = norm(config, "head_dim"), norm(config, "head_dim")

    def project(self, states: Tensor, positions: Tensor) -> KV:
        keys = self.k_norm(self._heads(self.k_proj(states)))
        return KV(self._rotate(keys, positions), self._heads(self.v_proj(states)))

    def forward(
        self,
        states: Tensor,  # [batch, tokens, hidden]
        positions: Tensor,  # [tokens]
        past: KV | None,
        visible: Tensor,  # [tokens, past tokens + tokens]
    ) -> tuple[Tensor, KV]:
        queries = self._rotate(self.q_norm(self._heads(self.q_proj(states))), positions)
        seen = self.project(states, positions)
        if past is not None:
            seen = KV(*(torch.cat(parts, 2) for parts in zip(past, seen, strict=True)))
        mixed = functional.scaled_dot_product_attention(queries, *seen, visible, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), seen

    def _heads(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (-1, self.head)).transpose(1, 2)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] / self.theta ** (torch.arange(0, self.head, 2) / self.head)
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(states)) * self.up_proj(states))


class Experts(nn.Module):
    """Runs every expert, and gives no weight to those that the router did not pick."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        assert config["norm_topk_prob"]
        hidden, count = config["hidden_size"], config["num_local_experts"]
        self.picks = config["num_experts_per_tok"]
        self.gate = linear(hidden, count)
        self.experts = nn.ModuleList(
            FeedForward(hidden, config["moe_intermediate_size"]) for _ in range(count)
        )

    def forward(self, states: Tensor) -> Tensor:
        scores = self.gate(states)
        best = scores.topk(self.picks)
        weights = torch.zeros_like(scores).scatter(-1, best.indices, best.values.softmax(-1))
        outputs = torch.stack([expert(states) for expert in self.experts], -2)
        return (weights[..., None] * outputs).sum(-2)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)
        self.self_attn = Attention(config)
        self.mlp = (
            Experts(config)
            if config["model_type"] == "qwen3_moe"
            else FeedForward(config["hidden_size"], config["intermediate_size"])
        )

    def forward(
        self, states: Tensor, positions: Tensor, past: KV | None, visible: Tensor
    ) -> tuple[Tensor, KV]:
        attended, seen = self.self_attn(self.input_layernorm(states), positions, past, visible)
        states = states + attended
        return states + self.mlp(self.post_attention_layernorm(states)), seen
