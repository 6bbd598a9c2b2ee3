"""stable_topk against a stable sort. On a GPU, both of its kernels are tested."""

import random

import pytest
import torch

from graft.errors import GraftError
from graft.topk import MAX_COLUMNS, hopper, portable, stable_topk

SPECIAL = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-40, -1e-40, 3e38, -3e38, 1.0]
DISTRIBUTIONS = {
    "normal": lambda size: torch.randn(size),
    "uniform": lambda size: torch.rand(size),
    "few values": lambda size: torch.randn(size).round(),
    "one value": lambda size: torch.full(size, -2.5),
    "close": lambda size: 1 + torch.randint(700, size) * 2.0**-23,
    "signed zeros": lambda size: (torch.randn(size) - 2.5).relu() * torch.randn(size).sign(),
    "mostly NaN": lambda size: (torch.randn(size) - 2).log(),
    "special": lambda size: torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), size)],
    "any bits": lambda size: torch.randint(-(2**31), 2**31, size).int().view(torch.float32),
    "rising": lambda size: torch.randn(size).sort().values,
}


def reference(scores, starts, ends, k):
    rows = []
    for row, start, end in zip(scores.cpu().double(), starts, ends, strict=True):
        row = row[start : max(start, end)].nan_to_num(nan=-2e300, neginf=-1e300, posinf=1e300)
        ids = row.sort(descending=True, stable=True).indices[:k].sort().values.tolist()
        rows.append(ids + [-1] * (k - len(ids)))
    return rows


@pytest.fixture(params=["default", pytest.param("portable", marks=pytest.mark.gpu)])
def topk(request, device, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(hopper, "select", portable.select)

    def run(scores, starts, ends, k):
        """The result as lists, after a check against the reference."""
        bounds = [
            each and torch.tensor(each, dtype=torch.int32, device=device) for each in (starts, ends)
        ]
        out = torch.full((len(scores), k), -7, dtype=torch.int32, device=device)
        stable_topk(scores.to(device), *bounds, out)
        assert out.tolist() == reference(scores, starts or [0] * len(ends), ends, k)
        return out.tolist()

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_random_rows_match_a_stable_sort(topk, device, name, dtype):
    generator = random.Random(name)
    torch.manual_seed(len(name))
    for _ in range(12 if device.type == "cuda" else 2):
        k = generator.choice([1, 7, 512, 2048, 4096, generator.randint(1, 4096)])
        columns = k + generator.choice([9, 3001, 20001, 70003])
        rows = generator.choice([6, 20, 40, 70, 140]) if device.type == "cuda" else 6
        starts = [generator.choice([0, 1, 2, 3, generator.randrange(columns)]) for _ in range(rows)]
        ends = [generator.choice([columns, generator.randint(0, columns)]) for _ in range(rows)]
        ends[:3] = [min(columns, start + k + more) for more, start in enumerate(starts[:3], -1)]
        topk(DISTRIBUTIONS[name]((rows, columns)).to(dtype), starts, ends, k)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("copies", [1, 16], ids=["wide blocks", "narrow blocks"])
def test_rows_that_fit_in_registers_match_it_too(topk, copies, dtype):
    torch.manual_seed(copies)
    ends = [2049, 2050, 2051, 2052, 4099, 8189, 8191, 8192, 8193] * copies
    for make in DISTRIBUTIONS.values():
        for k in (1, 2048):
            topk(make((len(ends), 8200)).to(dtype), None, ends, k)


@pytest.mark.parametrize("name", ["normal", "one value"])
def test_a_row_of_a_million(topk, name):
    torch.manual_seed(0)
    topk(DISTRIBUTIONS[name]((1, 2**20 + 3)), None, [2**20 + 3], 4096)


def test_a_long_row_with_few_numbers_is_filled_with_the_first_nans(topk):
    scores = torch.full((1, 30000), torch.nan)
    scores[0, [20001, 29999]] = torch.tensor([-torch.inf, 1.0])
    assert topk(scores, [1], [30000], 5) == [[0, 1, 2, 20000, 29998]]


def test_empty_and_negative_rows_are_all_padding(topk):
    assert topk(torch.ones(3, 9), [0, 4, 6], [-1, 4, 2], 2) == [[-1, -1]] * 3
    assert topk(torch.ones(1, 0), None, [0], 2) == [[-1, -1]]


def test_close_scores_in_one_bin_are_all_told_apart(topk):
    torch.manual_seed(0)
    steps = torch.randperm(40000)
    (ids,) = topk(1 + steps[None] * 2.0**-23, None, [40000], 2048)
    assert steps[ids].min() == 40000 - 2048


def test_ids_are_relative_to_the_start(topk):
    assert topk(torch.tensor([[9.0, 9, 0, 5, 1, 7, 9]]), [2], [6], 2) == [[1, 3]]


def test_a_plateau_of_zeros_goes_to_the_lowest_ids(topk):
    scores = torch.zeros(1, 50000)
    scores[0, ::2], scores[0, -1] = -0.0, 1.0
    assert topk(scores, None, [50000], 2048) == [[*range(2047), 49999]]


def test_a_row_does_not_depend_on_its_batch(topk, device):
    torch.manual_seed(0)
    scores = torch.randn(150 if device.type == "cuda" else 3, 30000).round(decimals=1)
    whole = topk(scores, None, [30000] * len(scores), 512)
    assert topk(scores[-1:], None, [30000], 512) == whole[-1:]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_strided_tensors_and_bounds_past_the_row(device, id_dtype, step):
    torch.manual_seed(0)
    scores = torch.randn(6, 1001, device=device)[::2, 1:900:step]
    bounds = torch.tensor(
        [[-5, 400], [3, torch.iinfo(id_dtype).max], [10**6, 10**7]], dtype=id_dtype
    )
    buffer = torch.full((3, 70), -7, dtype=id_dtype, device=device)
    out = buffer[:, 1 : 1 + 32 * step : step]
    stable_topk(scores, *bounds.to(device).unbind(1), out)
    assert out.tolist() == reference(scores, [0, 3, 0], [400, 900, 0], 32)
    assert (buffer == -7).sum() == 3 * (70 - 32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scores": torch.zeros(2, 9).half()}, "scores must be torch.float32 or torch.bfloat16"),
        ({"scores": torch.zeros(9)}, r"scores must be \[rows, columns\]"),
        ({"scores": torch.zeros(2, 1).expand(2, MAX_COLUMNS + 1)}, "columns, and the limit is"),
        ({"ends": torch.zeros(3).int()}, r"ends must be \[rows\]"),
        ({"starts": torch.zeros(2)}, "starts must be torch.int32 or torch.int64"),
        ({"out": torch.zeros(2, 4097).int()}, "k is 4097, and the limit is 4096"),
        ({"out": torch.zeros(2, 4, device="meta").int()}, "out is on meta"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    good = {"scores": torch.zeros(2, 9), "starts": None, "ends": torch.zeros(2).int()}
    with pytest.raises(GraftError, match=cause):
        stable_topk(**good | {"out": torch.zeros(2, 4).int()} | change)


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (12, 0)])
def test_the_cuda_kernel_compiles(capability):
    assert hopper.build(torch.bfloat16, torch.int64, 512, capability).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_scores_and_lengths(device):
    scores = torch.zeros(4, 100000, device=device)
    ends = torch.zeros(4, dtype=torch.int32, device=device)
    out = torch.zeros(4, 2048, dtype=torch.int32, device=device)
    stable_topk(scores, None, ends, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host sync would fail the capture
        stable_topk(scores, None, ends, out)
    for lengths in ([100000, 5, 9000, 50000], [-1, 100000, 70001, 2049]):
        scores.normal_().round_(decimals=1)
        ends.copy_(torch.tensor(lengths))
        graph.replay()
        assert out.tolist() == reference(scores, [0] * 4, lengths, 2048)
