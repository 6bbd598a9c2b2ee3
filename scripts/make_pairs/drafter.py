"""A DFlash drafter, which predicts a block of tokens in one pass.

A block is the last known token, called its anchor, and then mask tokens. It attends to all of
itself, and to the target's hidden states before the anchor. It borrows the target's embeddings.
"""

import torch
from torch import Tensor, nn

from .layers import Config, Layer, linear, norm
from .target import Target


class Drafter(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.block = config, config["block_size"]
        self.mask_token = config["dflash_config"]["mask_token_id"]
        self.target_layers = config["dflash_config"]["target_layer_ids"]
        self.fc = linear(len(self.target_layers) * config["hidden_size"], config["hidden_size"])
        self.hidden_norm, self.norm = norm(config), norm(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))

    def forward(
        self,
        target: Target,
        tokens: Tensor,  # [batch, tokens]
        target_states: list[Tensor],  # of those tokens
        anchors: Tensor,  # [blocks]: positions
    ) -> Tensor:
        """[batch, blocks, block - 1, vocabulary]: logits of the tokens that follow each anchor."""
        context = torch.cat([target_states[layer] for layer in self.target_layers], -1)
        context, context_positions = self.hidden_norm(self.fc(context)), torch.arange(len(tokens.T))

        blocks = torch.full((len(tokens), len(anchors), self.block), self.mask_token)
        blocks[:, :, 0] = tokens[:, anchors]
        positions = (anchors[:, None] + torch.arange(self.block)).flatten()
        owner = torch.arange(len(anchors)).repeat_interleave(self.block)
        visible = torch.cat([context_positions < anchors[owner, None], owner == owner[:, None]], 1)

        states = target.embed_tokens(blocks.flatten(1))
        for layer in self.layers:
            assert isinstance(layer, Layer)
            past = layer.self_attn.project(context, context_positions)
            states, _ = layer(states, positions, past, visible)
        return target.head(self.norm(states.unflatten(1, (-1, self.block))[:, :, 1:]))
