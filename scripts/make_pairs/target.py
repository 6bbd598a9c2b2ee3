"""A Qwen3 or Qwen3-MoE with tied embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .layers import KV, Config, Layer, norm


class Pass(NamedTuple):
    logits: Tensor  # [batch, tokens, vocabulary]
    states: list[Tensor]  # each layer's output
    cache: list[KV]


class Target(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        assert config["tie_word_embeddings"]
        self.config = config
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        nn.init.normal_(self.embed_tokens.weight, std=0.05)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = norm(config)

    def head(self, states: Tensor) -> Tensor:
        return states @ self.embed_tokens.weight.T

    def forward(self, tokens: Tensor, past: list[KV] | None = None) -> Pass:
        start = past[0].keys.shape[2] if past else 0
        every = torch.arange(start + tokens.shape[1])
        positions = every[start:]
        visible = every <= positions[:, None]
        states, outputs, cache = self.embed_tokens(tokens), [], []
        for index, layer in enumerate(self.layers):
            states, seen = layer(states, positions, past[index] if past else None, visible)
            outputs.append(states)
            cache.append(seen)
        return Pass(self.head(self.norm(states)), outputs, cache)

    @torch.no_grad()
    def generate(self, prompts: Tensor, count: int, temperature: float = 0) -> Tensor:
        """[batch, tokens + count]: the prompts and their continuations."""
        parts, cache = [prompts], None
        for _ in range(count):
            logits, _, cache = self(parts[-1], cache)
            scores = logits[:, -1]
            if temperature:
                scores = scores - temperature * torch.empty_like(scores).exponential_().log()
            parts.append(scores.argmax(-1, keepdim=True))
        return torch.cat(parts, 1)
