"""DFlash2 scores each depth's candidates anew under each possible parent, which suits trees.

DSpine does the same.

Mirrors vllm.v1.worker.gpu.spec_decode.dflash2.speculator.DFlash2Speculator._score_candidates
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspine.speculator import DSpineSpeculator

from ...candidates.choices import Choices
from ...candidates.shortlist import noise_of
from .block import BlockTreeSpeculator


class DFlash2TreeSpeculator(BlockTreeSpeculator, DFlash2Speculator):
    """The K lists along the chain come first, then one for each depth and possible parent."""

    def allocate_choices(self) -> tuple[Choices, Tensor]:
        lists = self.shape.depth * (1 + self.top_k)
        size = (self.max_num_reqs, lists, min(self.shape.choices, self.top_k))
        return Choices.allocate(size, self.device), self.idx_mapping.new_zeros(size).int()

    def _prepare_candidates(self, output: Tensor, requests: int) -> tuple[Tensor, Tensor]:
        # [requests, depth, candidates] and [requests, depth, parents, candidates]
        tokens, logits = super()._prepare_candidates(output, requests)
        if self.shape.is_tuned:
            rows = requests * self.shape.depth
            draws = (self.sample_idx_mapping[:rows], self.sample_pos[:rows] - 1, self.noise)
            logits = logits + noise_of(tokens.flatten(0, 1), *draws).view_as(tokens).unsqueeze(2)
        self.scored = tokens, logits
        return self.scored

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        super()._generate_draft(num_reqs, *args, **kwargs)
        assert self.follows is not None
        tokens, logits = self.scored
        depth = self.shape.depth
        scores = logits.log_softmax(-1, dtype=torch.float32)
        scores, ranked = scores.sort(descending=True, stable=True)
        below = torch.arange(1, depth + 1, device=self.device)[:, None, None]
        follows = torch.where(below < depth, depth + below * self.top_k + ranked, -1)
        lists = (tokens.unsqueeze(2).expand_as(ranked).gather(-1, ranked), scores, follows)

        # At depth 1, every parent is the root.
        chain = (tokens == self.draft_tokens[:num_reqs, :, None]).int().argmax(-1)
        parents = chain.roll(1, 1)[:, :, None, None].expand(-1, -1, 1, self.top_k)
        for kept, new in zip((*self.choices, self.follows), lists, strict=True):
            new = torch.cat([new.gather(2, parents).squeeze(2), new.flatten(1, 2)], 1)
            kept[:num_reqs] = new[..., : kept.shape[-1]]


class DSpineTreeSpeculator(DFlash2TreeSpeculator, DSpineSpeculator): ...
