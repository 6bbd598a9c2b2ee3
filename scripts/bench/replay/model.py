"""The target runs in Transformers here, on the CPU, with a mask for each tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from graft.experimental.tree.successors.counting import Writing
from graft.experimental.tree.successors.table import WIDTH


class Target:
    def __init__(self, name: str, dtype: str = "float32") -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        self.model.requires_grad_(False)
        ends = self.model.generation_config.eos_token_id
        self.ends = set(ends if isinstance(ends, list) else [ends])

    def write(self, prompts: Sequence[list[int]], tokens: int, temperature: float) -> list[Writing]:
        """The prompts are answered together. An answer that has ended leaves the batch."""
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
        mask = torch.arange(longest) >= longest - torch.tensor(list(map(len, prompts)))[:, None]
        positions, live, cache = (mask.cumsum(1) - 1).clamp(min=0), torch.arange(len(ids)), None
        answers: list[list[tuple[Tensor, ...]]] = [[] for _ in prompts]
        for _ in range(tokens):
            output = self.model(ids, mask, positions, cache, logits_to_keep=1)
            logprobs, cache = output.logits[:, 0].float().log_softmax(1), output.past_key_values
            ids = torch.multinomial((logprobs / temperature).softmax(1), 1)
            best = logprobs.topk(WIDTH)
            for index, *row in zip(live, ids, best.indices, best.values, strict=True):
                answers[index].append(tuple(row))
            mask, positions = torch.cat([mask, mask[:, -1:]], 1), positions[:, -1:] + 1
            if not (goes_on := ~torch.isin(ids[:, 0], torch.tensor(list(self.ends)))).all():
                cache.batch_select_indices(goes_on)
                ids, mask, positions, live = (x[goes_on] for x in (ids, mask, positions, live))
            if not len(live):
                break
        stacked = [[torch.stack(x).numpy() for x in zip(*each, strict=True)] for each in answers]
        return [
            Writing([*prompt, *ids[:, 0].tolist()], *best)
            for prompt, (ids, *best) in zip(prompts, stacked, strict=True)
        ]

    def prefill(self, prompt: list[int]) -> tuple[Tensor, Any]:
        """The result is the last row's logits, and the cache."""
        output = self.model(torch.tensor([prompt]), logits_to_keep=1)
        return output.logits[0].float(), output.past_key_values

    def verify(self, cache: Any, tokens: Tensor, parents: list[int]) -> Tensor:
        """The root and the nodes get their logits. The cache takes in all of them."""
        context, sees = cache.get_seq_length(), torch.eye(len(tokens), dtype=torch.bool)
        for node, parent in enumerate(parents):
            sees[node] |= sees[parent].clone()
        mask = torch.cat([sees.new_ones(len(tokens), context), sees], 1)[None, None]
        positions = context + sees.sum(1) - 1
        output = self.model(tokens.clamp(min=0)[None], mask, positions[None], cache)
        return output.logits[0].float()

    @staticmethod
    def commit(cache: Any, rows: int, path: list[int]) -> None:
        """Of the cache's last rows, only those of the path stay."""
        context = cache.get_seq_length() - rows
        kept = torch.cat([torch.arange(context), context + torch.tensor(path)])
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
