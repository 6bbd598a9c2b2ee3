"""The kernel that marks dead rows, against a plain loop."""

import itertools
import random

import pytest
import torch

from graft.experimental.draft_trunc.marks import mark_dead


@pytest.mark.parametrize("seed", range(8))
def test_only_drafts_under_the_cut_die_and_a_pad_is_never_counted(device, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 2, 16, 64, 65, 128]) for _ in range(draw.randint(1, 6))]
    starts = [0, *itertools.accumulate(sizes)]
    rows, tokens = starts[-1], 2 * starts[-1]
    indices = sorted(draw.sample(range(tokens), rows))
    margins = draw.choices([-0.5, -1e-9, 0.0, 0.3, float("nan")], k=rows)
    ids, before = draw.choices([-1, 0, 7], k=tokens), draw.choices([False, True], k=tokens)

    dead = [margin < 0 and row not in starts for row, margin in enumerate(margins)]
    drafts = [
        [row for row in range(start + 1, end) if ids[indices[row]] >= 0]
        for start, end in itertools.pairwise(starts)
    ]
    padding = dict(enumerate(before)) | dict(zip(indices, dead, strict=True))

    inputs = [torch.tensor(each, device=device) for each in (margins, starts, indices, ids)]
    is_padding, total = torch.tensor(before, device=device), torch.tensor([5], device=device)
    found, live = mark_dead(*inputs, is_padding, total)
    assert found.tolist() == dead and is_padding.tolist() == [*padding.values()]
    assert live.tolist() == [sum(not dead[row] for row in each) for each in drafts]
    assert total.item() == 5 + sum(dead[row] for each in drafts for row in each)
