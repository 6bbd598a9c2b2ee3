import random

import pytest
import torch

from graft.experimental.tree.candidates.hints import HINT_TOKENS, Hints, add_hints
from graft.experimental.tree.candidates.lookup import Lookup, remember

FIELD, ENTRIES = 2**20 - 1, 1 << 14


def table_of(device, text, hint=None, gained=1):
    """Each entry's fingerprint and token, after the text and then the hint."""
    lookup, idx_mapping = Lookup.allocate(2, ENTRIES, device), torch.tensor([1], device=device)
    lengths, sampled = (torch.tensor(each).int().to(device) for each in ([0, len(text)], [gained]))
    step = (torch.tensor([text, text]).int().to(device), lengths, idx_mapping, sampled)
    remember(lookup, *step)
    if hint:
        padded = torch.tensor([hint + [-1] * (HINT_TOKENS - len(hint))]).int()
        add_hints(lookup, Hints(lengths[:1], padded.to(device)), *step)
    assert not lookup.table[0].any()
    return {at: entry & (2**40 - 1) for at, entry in enumerate(lookup.table[1].tolist()) if entry}


def entry_after(device, run, token):
    """The one that holds `token` after exactly this run."""
    longer, shorter = (table_of(device, [*each, token]) for each in (run, [999, *run[1:]]))
    own = longer.items() - shorter.items()
    other = table_of(device, [998, *run, token]).items()
    (found,) = [each for each in own & other if each[1] & FIELD == token]
    return found


@pytest.mark.parametrize("seed", range(3))
def test_each_run_inside_a_stretch_gives_what_first_follows_it(device, seed):
    draw = random.Random(seed)
    text, stretches = draw.choices(range(4), k=9), [draw.choices(range(4), k=n) for n in (5, 3)]
    text[-1] = 7  # the step's one new token, which no hint holds
    expected = {}
    for stretch in stretches:
        for end in range(1, len(stretch)):
            for length in (n for n in (1, 2, 4) if n <= end):
                expected.setdefault(tuple(stretch[end - length : end]), 100 + stretch[end])
    hinted = table_of(device, text, [*stretches[0], -1, *stretches[1]])
    entries = dict(entry_after(device, run, token) for run, token in expected.items())
    assert hinted == table_of(device, text) | {at: entry - 100 for at, entry in entries.items()}


@pytest.mark.parametrize(("gained", "key"), [(1, 5), (3, 6)])
def test_a_key_that_the_step_has_written_gives_way_to_the_next(device, gained, key):
    at, _ = entry_after(device, [1], 100)
    assert table_of(device, [9, 1, 5, 8], [1, 5, -1, 1, 6], gained)[at] & FIELD == key
