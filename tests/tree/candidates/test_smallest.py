import pytest
import torch
import triton
import triton.language as tl

from graft.experimental.tree.candidates.smallest import one_by_one


@triton.jit
def _select_kernel(out_ptr, keys_ptr, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    row = tl.program_id(0)
    keys = tl.load(keys_ptr + row * WIDTH + tl.arange(0, WIDTH)[None, :])
    tl.store(out_ptr + row * COUNT + tl.arange(0, COUNT)[None, :], one_by_one(keys, COUNT))


@pytest.mark.parametrize(("width", "count"), [(32, 32), (256, 8), (2048, 32), (8192, 32)])
def test_the_smallest_keys_are_found_wherever_they_lie(device, width, count):
    torch.manual_seed(width)
    rising = torch.arange(width)
    keys = torch.stack([rising, 2**31 - 1 - rising, *(torch.randperm(width) for _ in range(4))])
    keys = keys.to(device, torch.int32)
    out = keys.new_empty(len(keys), count)
    _select_kernel[(len(keys),)](out, keys, width, count, num_warps=8)
    assert torch.equal(out, keys.sort().values[:, :count])
