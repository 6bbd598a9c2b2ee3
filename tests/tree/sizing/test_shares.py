import itertools
import random

import numpy as np
import pytest
import torch

from graft.experimental.tree.sizing.layout import even_shares, fill_graph, groups_of
from graft.experimental.tree.sizing.shares import share_rows


@pytest.mark.parametrize("seed", range(12))
def test_the_best_chances_of_all_requests_get_the_rows(device, seed):
    draw = random.Random(seed)
    requests, size = draw.choice([1, 2, 9, 70]), draw.choice([2, 16, 41])
    idx_mapping = draw.sample(range(requests + 3), requests)
    steps = torch.tensor(draw.choices([1, 0.9, 0.5, 0], [3, 9, 9, 1], k=(requests + 3) * size))
    chances = steps.view(-1, size).cumprod(1)  # with many ties
    offered = [size - 1, *(draw.randrange(size) for _ in range(requests - 1))]
    others = [1 if nodes else draw.randint(1, 90) for nodes in offered]
    budget, mean = draw.randint(0, sum(offered)), draw.randint(1, size - 1)

    counts = torch.tensor([[*each, 0] for each in zip(offered, others, strict=True)]).int()
    numbers = torch.zeros_like(chances, dtype=torch.int32, device=device)
    starts = torch.zeros(2, 80, dtype=torch.int32, device=device)
    inputs = (each.to(device) for each in (chances, torch.tensor(idx_mapping), counts))
    share_rows(*inputs, size - 1, budget, mean, numbers, *starts)

    ranked = sorted(
        (-float(chances[idx_mapping[request], node]), node, request)
        for request in range(requests)
        for node in range(1, offered[request] + 1)
    )[:budget]
    shares = np.bincount([request for *_, request in ranked], minlength=requests)
    assert starts[0, 1 : requests + 1].tolist() == [*itertools.accumulate(shares + others)]
    assert starts[1, 1 : requests + 1].tolist() == [*itertools.accumulate(shares + 1)]
    assert all(node <= shares[request] for _, node, request in ranked)
    found = [int(numbers[idx_mapping[request], node]) for _, node, request in ranked]
    assert found == [1 + rank * mean // budget for rank in range(budget)]


@pytest.mark.parametrize("seed", range(8))
def test_each_run_of_one_adapter_keeps_the_rows_that_the_host_gave_it(device, seed):
    draw, requests = np.random.default_rng(seed), 12
    offered, adapters = draw.integers(0, 16, requests), np.repeat(draw.integers(0, 3, 4), 3)
    budget = int(draw.integers(0, offered.sum() + 1))
    even = even_shares(offered, budget)
    assert even.sum() == budget and ((even == offered) | (even >= even.max() - 1)).all()

    chances = torch.tensor(draw.random((requests, 16)), device=device).float().cumprod(1)
    counts = torch.tensor([[each, 1, 0] for each in offered], device=device).int()
    groups = torch.tensor(groups_of(adapters, even), device=device).int()
    starts = torch.zeros(2, 16, dtype=torch.int32, device=device)
    inputs = (chances, torch.arange(requests, device=device), counts, 15, budget, 3)
    share_rows(*inputs, torch.zeros_like(chances).int(), *starts, groups)

    shares = counts[:, 2].cpu().numpy()
    assert adapters.repeat(shares + 1).tolist() == adapters.repeat(even + 1).tolist()
    assert (shares <= offered).all() and ((shares != even).any() or seed > 3)


@pytest.mark.parametrize(
    ("wanted", "others", "expected"),
    [(186, 62, 194), (192, 96, 160), (20, 225, 31), (300, 100, 300), (1, 3, 61)],
)
def test_the_budget_fills_the_nearest_graph(device, wanted, others, expected):
    assert fill_graph(wanted, others, [64, 224, 256, 320]) == expected
    assert fill_graph(wanted, others, []) == wanted
