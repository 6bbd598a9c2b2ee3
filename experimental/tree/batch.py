"""A step is three values: the scheduler's `Plan`, the worker's `TreeBatch`, and a `StepResult`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from .candidates.answers import MemoryUpdate


class Plan(NamedTuple):
    """The scheduler sends each rank a plan. A step verifies old trees, and then builds new ones.

    Where a mean is given, the trees share that many rows a request, and the likeliest nodes get
    them. Otherwise every node that the scheduler has made room for is verified.
    """

    nodes: int  # of each new tree
    next_mean_nodes: int | None = None  # of the new trees
    mean_nodes: int | None = None  # of the old trees
    is_chain: bool = False  # the control file asks for the drafter's first choices alone
    memory: MemoryUpdate | None = None
    idle_nodes: int | None = None  # that data-parallel ranks have agreed on
    regime: int = 0  # the sizer's, which learns from this step when its result comes
    is_unread: bool = False  # all its tokens lie before any window that a drafter will read


class Layout(NamedTuple):
    """A layout says which requests of a forward pass have trees. vLLM sorts them first."""

    num_reqs: int = 0
    num_trees: int = 0
    num_tokens: int = 0  # rows of all the trees, roots included
    max_query_len: int = 1  # no tree has more rows
    mean_nodes: int | None = None  # if the trees share their rows, as only the device knows how
    # The pass is a graph that serves any batch, whose layers read `Trees.num_trees`. While that
    # graph is captured, the sizes here are upper bounds.
    is_on_device: bool = False
    is_trees_alone: bool = False  # such a graph serves only batches in which all have trees

    @property
    def num_nodes(self) -> int:
        return self.num_tokens - self.num_trees

    @property
    def is_any_batch(self) -> bool:
        return self.is_on_device and not self.is_trees_alone

    @property
    def is_mixed(self) -> bool:
        return self.num_trees < self.num_reqs


NO_TREES = Layout()


class TreeBatch(NamedTuple):
    """Each tensor is the start of a buffer whose address never changes."""

    plan: Plan
    layout: Layout
    idx_mapping: Tensor  # [requests]
    query_start_loc: Tensor  # [requests + 1], and any padding
    seq_lens: Tensor  # [requests], and any padding
    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    is_padding: Tensor | None  # [tokens], if it marks the nodes that another experiment has cut
    slot_mappings: Tensor  # [KV groups, max tokens], as they were before any cut; for the trees
    all_token_ids: Tensor  # [max_num_reqs, max_model_len]
    total_len: Tensor  # [max_num_reqs]
    last_sampled_tokens: Tensor  # [max_num_reqs, 1]

    @property
    def tree_idx_mapping(self) -> Tensor:
        return self.idx_mapping[: self.layout.num_trees]


class StepResult(NamedTuple):
    """The worker answers with what ran, which may be less than the scheduler made room for."""

    num_nodes: int  # rows that verified a node
    can_share_rows: bool  # a plan may give a mean
    # With --nodes auto, the totals since boot by node number: verified, and accepted.
    by_node: list[list[int]] | None
    counters: dict[str, int]  # totals since boot, for /metrics
