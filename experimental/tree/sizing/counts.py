"""`Counts` keeps the totals of what was verified and accepted, and never waits for the GPU."""

from torch import Tensor

from graft.engine.device_counts import DeviceCounts

from ..batch import TreeBatch
from ..metrics import OUTCOMES
from ..trees import Trees
from .tally import tally, tally_outcomes


class Counts:
    def __init__(self, trees: Trees, counts_by_node: bool) -> None:
        self.trees, device = trees, trees.parents.device
        self.outcomes = DeviceCounts(len(OUTCOMES), device=device)
        self.by_node = DeviceCounts(2, trees.size, device=device) if counts_by_node else None
        self.verified_steps = 0

    def add(self, batch: TreeBatch, num_sampled: Tensor, node_numbers: Tensor) -> None:
        """Where the trees shared their rows, `node_numbers` is from `share_rows`."""
        idx_mapping, mean = batch.tree_idx_mapping, batch.layout.mean_nodes
        tally_outcomes(self.outcomes.totals, idx_mapping, num_sampled, self.trees)
        self.outcomes.publish()
        if self.by_node:
            paths = (batch.query_start_loc, idx_mapping, num_sampled, self.trees)
            tally(self.by_node.totals, *paths, (node_numbers, mean) if mean else None)
            self.by_node.publish()

    def read(self) -> tuple[list[list[int]] | None, dict[str, int]]:
        """The totals are a `StepResult`'s `by_node` and `counters`, and may be some steps old."""
        counters = dict(zip(OUTCOMES, self.outcomes.read(), strict=True))
        counters["verified_steps"] = self.verified_steps
        return self.by_node.read() if self.by_node else None, counters
