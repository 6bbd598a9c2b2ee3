"""`TreeStep` is the step around the target's pass. vLLM's runner calls its stages in this order.

No stage waits for the GPU. `Trees` carries each request's tree from one step's end to the next.
The commit and the build replay as CUDA graphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .batch import Layout, Plan, TreeBatch
from .builders.builder import Builder, GrammarClues
from .builders.survival import Odds, grade_chain, predict_survival
from .candidates.arrivals import Arrival, Arrivals
from .candidates.choices import Candidates
from .layers import LayerKind
from .noise import Noise
from .sizing.counts import Counts
from .sizing.shares import share_rows
from .stage_graphs import StageGraphs, addresses
from .verify.compact import compact_rows
from .verify.masks import DeviceMasks, apply_masks
from .verify.walk import walk

# It takes the drafts, `idx_mapping` and tables by slot, and gives them the first rank's values.
Broadcast = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]


class TreeStep:
    def __init__(self, builder: Builder, temperatures: Tensor, broadcast: Broadcast) -> None:
        self.builder, self.trees, self.broadcast = builder, builder.trees, broadcast
        self.arrivals = Arrivals(self.trees, temperatures)
        self.counts = Counts(self.trees, builder.shape.is_auto)
        self.odds = Odds.like(self.trees)
        self.node_numbers = torch.zeros_like(self.trees.parents)
        self.num_sampled = self.trees.parents.new_zeros(len(self.trees.parents))
        self.graphs = StageGraphs()

    def begin(self, plan: Plan, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            self.arrivals.add(arrival)
        if plan.memory and plan.memory.answers:
            self.builder.remember(plan.memory.answers)

    def share(self, layout: Layout, idx_mapping: Tensor, counts: Tensor, *others: Any) -> None:
        """If the plan has a mean, the likeliest nodes get the rows. `share_rows` has the shapes."""
        assert self.builder.survival is not None and layout.mean_nodes
        sizes = (max(1, layout.max_query_len - 1), layout.num_nodes, layout.mean_nodes)
        share_rows(self.builder.survival, idx_mapping, counts, *sizes, self.node_numbers, *others)

    def mask(
        self, batch: TreeBatch, logits: Tensor, cu_num_logits: Tensor, masks: DeviceMasks
    ) -> GrammarClues:
        """If a request has a grammar, each node's logits get the mask of its own path."""
        apply_masks(logits, masks, cu_num_logits, batch.idx_mapping, self.trees)
        return self.builder.see_masks(batch, masks, cu_num_logits)

    def verify(
        self,
        logits: Tensor,
        processed: Tensor,  # by each request's sampling parameters
        positions: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        noise: Noise,
    ) -> tuple[Tensor, Tensor]:
        """The walk follows the target's own samples from the root, for one chunk of the batch."""
        requests = (cu_num_logits, idx_mapping)
        sampled, num_sampled = walk(processed, positions, *requests, self.trees, noise)
        self.builder.see_logits(logits, *requests, num_sampled)
        return sampled, num_sampled

    def commit(
        self,
        batch: TreeBatch,
        num_sampled: Tensor,
        layers: Sequence[LayerKind],
        hidden_states: Sequence[Tensor],  # that the drafter reads
    ) -> None:
        """After the commit, vLLM sees an ordinary accepted chain. It then runs the drafter."""
        layout, rows = batch.layout, (batch.input_ids, batch.positions, *hidden_states)
        if layout.num_trees or batch.plan.nodes:
            num_sampled = self.num_sampled[: len(num_sampled)].copy_(num_sampled)

        def commit() -> None:
            self.trees.num_trees.zero_()  # a dummy run may replay the target's graph
            paths = (batch.query_start_loc, batch.tree_idx_mapping, num_sampled, self.trees)
            compact_rows(rows, *paths)
            for kind in layers:
                kind.commit(batch, num_sampled)
            self.counts.add(batch, num_sampled, self.node_numbers)

        if layout.num_trees:
            self.graphs.run(commit, "commit", layout.num_trees, layout.mean_nodes, addresses(*rows))
            self.counts.verified_steps += layout.num_trees
        if batch.plan.nodes:
            for arrival in self.arrivals.take(batch.plan.is_chain):
                self.builder.add_request(arrival)

    def grade_chain(
        self, batch: TreeBatch, num_sampled: Tensor, num_rejected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With truncation, vLLM's estimator learns from the verdict on the first choices alone."""
        return grade_chain(batch.idx_mapping, num_sampled, num_rejected, self.trees, self.odds)

    def build(self, batch: TreeBatch, candidates: Candidates, clues: GrammarClues) -> Tensor:
        """Every rank gets the same tokens for the next trees, as [requests, N]."""
        requests, predictions = len(batch.idx_mapping), candidates.predictions

        def build() -> Tensor:
            drafts = self.builder.build(batch, candidates, self.num_sampled[:requests], clues)
            if predictions is not None:
                chain = candidates.choices.along_chain(self.builder.shape.depth)
                predict_survival(
                    drafts, chain, predictions, batch.idx_mapping, self.trees, self.odds
                )
            return drafts

        sizes = (requests, batch.plan.nodes, candidates.depth, clues.key)
        inputs = addresses(*candidates.choices, candidates.follows, predictions)
        drafts = self.graphs.run(build, "build", sizes, inputs)
        tables = [each for each in (self.trees.parents, self.builder.survival) if each is not None]
        return self.broadcast(drafts, batch.idx_mapping, tables)

    @property
    def survival(self) -> Tensor:
        """Truncation reads each node's chance to be accepted from this [max_num_reqs, N] view."""
        learned = self.builder.survival
        return (self.odds.survival if learned is None else learned)[:, 1:]
