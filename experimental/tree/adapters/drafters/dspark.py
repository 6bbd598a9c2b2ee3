"""DSpark's Markov head adds to each depth's logits a bias for the token before.

Mirrors vllm.v1.worker.gpu.spec_decode.dspark.speculator.DSparkSpeculator._sample_markov_chain
Mirrors vllm.v1.worker.gpu.spec_decode.dspark.speculator.DSparkSpeculator._sample_sequential_topk
Uses vllm.model_executor.models.qwen3_dspark.Qwen3DSparkForCausalLM
"""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from ...candidates.choices import Choices
from .block import BlockTreeSpeculator

# Each costs a row of logits at every depth, and no further pass of the drafter.
_PARENTS = 4


class DSparkTreeSpeculator(BlockTreeSpeculator, DSparkSpeculator):
    """Each depth has a list for each of the best few tokens of the chain's list above it.

    List `parent * K + depth` follows the token of rank `parent`, so the chain's lists come first.
    A list depends only on its depth and that token, so it continues any node that holds the token.
    """

    def allocate_choices(self) -> tuple[Choices, Tensor]:
        drafted = getattr(self.draft_model_config.hf_config, "draft_vocab_size", None)
        self.target_words = self.vllm_config.model_config.get_vocab_size()
        words = min(self.target_words, drafted or self.vocab_size)
        count = min(self.shape.choices, self._draft_topk or words, words)
        self.parents = 1 if self.shape.builder == "star" else min(_PARENTS, count)
        size = (self.max_num_reqs, self.parents * self.shape.depth, count)
        follows = torch.full(size, -1, dtype=torch.int32, device=self.device)
        return Choices.allocate(size, self.device), follows

    def _sample_sequential(self, num_reqs: int, head_hidden: Tensor) -> None:
        """The first choices are drafted and the rest kept, inside the drafter's CUDA graph."""
        depth, rows = self.shape.depth, num_reqs * self.shape.depth
        states = head_hidden[self.sample_indices[:rows]]
        unbiased = self.model.compute_draft_logits(states).view(num_reqs, depth, -1)
        # [depth, requests * parents]
        idx_mapping, positions = (
            each.view(num_reqs, depth).T.repeat_interleave(self.parents, 1)
            for each in (self.sample_idx_mapping[:rows], self.sample_pos[:rows] - 1)
        )
        tokens, scores = (
            each[:num_reqs].unflatten(1, (self.parents, depth)) for each in self.choices
        )
        roots = self.input_buffers.input_ids[self._anchor_idx[:num_reqs]]
        parents = roots[:, None].expand(-1, self.parents)
        for step in range(depth):
            logits = self._in_target_vocabulary(self._logits_after(parents, unbiased[:, step]))
            along_chain = (logits[:: self.parents], idx_mapping[step][:: self.parents])
            self._maybe_predict_acceptance(*along_chain, self._step_cols[step])
            # Cloned, since a row's alignment would make Triton compile the kernels again.
            ranked = self.rank(logits, idx_mapping[step].clone(), positions[step].clone())
            for kept, new in zip((tokens, scores), ranked, strict=True):
                kept[:, :, step] = new.unflatten(0, (num_reqs, self.parents))
            parents = tokens[:, 0, step, : self.parents]
        self.draft_tokens[:num_reqs] = tokens[:, 0, :, 0]
        self._link(tokens)

    def _logits_after(self, parents: Tensor, unbiased: Tensor) -> Tensor:
        """A request's one row of logits becomes one for each parent, in the draft vocabulary."""
        embeddings = self.model.markov_embed(parents.flatten())
        if self._draft_topk is None:
            biases = self.model.markov_bias(embeddings).unflatten(0, parents.shape)
            return (unbiased[:, None] + biases).flatten(0, 1)
        best = (each.repeat_interleave(self.parents, 0) for each in unbiased.topk(self._draft_topk))
        nothing = unbiased.new_full((len(embeddings), unbiased.shape[1]), -torch.inf)
        return self.model.apply_markov_bias_gathered(embeddings, nothing, *best)

    def _in_target_vocabulary(self, logits: Tensor) -> Tensor:
        """The target's noise goes by its own token ids."""
        if self.model.draft_id_to_target_id is None:
            return logits[:, : self.target_words]
        ids = self.model.map_draft_to_target(torch.arange(logits.shape[1], device=self.device))
        return logits.new_full((len(logits), self.target_words), -torch.inf).index_copy_(
            1, ids, logits
        )

    def _link(self, tokens: Tensor) -> None:
        """`follows` is filled from the tokens, which are [requests, parents, depth, choices]."""
        assert self.follows is not None
        depth = self.shape.depth
        continued = tokens[:, :1, :-1, None, : self.parents]
        is_continued, parent = (tokens[:, :, :-1, :, None] == continued).int().max(-1)
        below = torch.arange(1, depth, device=self.device)[:, None]
        follows = self.follows[: len(tokens)].view_as(tokens)
        follows[:, :, :-1] = torch.where(is_continued > 0, parent * depth + below, -1)
