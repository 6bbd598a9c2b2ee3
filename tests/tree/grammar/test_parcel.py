import numpy as np
import pytest
import torch

from graft.experimental.tree.adapters.grammar.parcel import Parcel
from graft.experimental.tree.grammar.messages import Masks


@pytest.mark.parametrize("seed", range(10))
def test_everything_arrives_whole_and_aligned(seed):
    draw = np.random.default_rng(seed)
    count, width, words = draw.integers(1, 8, 3)

    def random(*size):
        return draw.integers(-(2**31), 2**31, size, np.int32)

    requests, grammars = draw.permutation(9)[:count].tolist(), [2**32] * count
    hints = random(count, 32) if seed % 2 else None
    masks = Masks(torch.tensor(random(20, words)), random(count, width), grammars, hints)
    parcel = Parcel(masks, requests, 9)
    buffer = torch.empty(Parcel.max_size(9, width), dtype=torch.int32)
    parcel.write(buffer.numpy())

    found = parcel.read(buffer, masks.bits)
    by_request = [2**32 * (each in requests) for each in range(9)]
    expected = (masks.bits, masks.of_node, requests, hints, by_request)
    for tensor, values in zip(found, expected, strict=True):
        assert tensor is values or (np.array_equal(tensor, values) and tensor.data_ptr() % 16 == 0)
