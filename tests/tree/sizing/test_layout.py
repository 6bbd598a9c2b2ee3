import random

import numpy as np
import pytest

from graft.experimental.tree.batch import Layout
from graft.experimental.tree.sizing.layout import RowLimits, lay_out


def test_with_no_mean_every_offered_node_runs():
    offered, limits = np.array([7, 3, 0]), RowLimits([], 4)
    assert lay_out(3, 52, offered, None, limits) == Layout(3, 2, 12, 8)
    assert lay_out(3, 42, None, 3, limits) == lay_out(3, 42, 0 * offered, 3, limits) == Layout(3)


@pytest.mark.parametrize("seed", range(20))
def test_shared_rows_keep_within_every_limit_and_give_each_tree_a_node_or_none_any(seed):
    draw = random.Random(seed)
    for _ in range(50):
        trees, others, mean = draw.randint(1, 40), draw.randint(0, 3), draw.choice([1, 3, 7, 15])
        offered = np.array([*(draw.randint(1, 4 * mean) for _ in range(trees)), *[0] * others])
        tokens = int(offered.sum()) + trees + others * draw.randint(1, 90)
        limits = RowLimits(draw.choice([[], [8, 64, 128, 256, 512]]), draw.choice([48, 256, 1766]))
        layout = lay_out(len(offered), tokens, offered, mean, limits)
        assert layout.num_trees in (0, trees) and layout.mean_nodes == mean
        assert layout.num_trees <= layout.num_nodes <= offered.sum()
        assert layout.num_nodes + len(offered) <= limits.max_logits
        assert limits.graphs or layout.num_nodes % trees == 0
        assert layout.num_trees or 2 * trees + others > limits.max_logits
