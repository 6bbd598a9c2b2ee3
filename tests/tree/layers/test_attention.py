"""Every attention backend that supports a layer gives what each node would get on its own."""

import itertools
import random
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from graft.experimental.tree.adapters.layers.mla.flash import FlashBackend
from graft.experimental.tree.layers.attention import cascade, hopper
from graft.experimental.tree.layers.attention.backend import LayerSpec
from graft.experimental.tree.layers.attention.cascade import CascadeBackend
from graft.experimental.tree.layers.attention.hopper import HopperBackend
from graft.experimental.tree.layers.attention.kernel import _decode
from graft.experimental.tree.layers.attention.plan import make_plan, most_parts
from graft.experimental.tree.layers.attention.portable import TritonBackend
from graft.experimental.tree.layers.rows import TreeRows
from graft.experimental.tree.trees import Trees
from tests.tree.layers.attention_cases import FP8, Case


class TorchCascade(CascadeBackend):
    """Torch takes the context, so that adding the nodes is tested on any device."""

    def plan_context(self, rows):
        return rows.query_start_loc.tolist(), rows.seq_lens.tolist()

    def attend_to_context(self, inputs, rows, plan):
        (starts, lengths), lse = plan, []
        query = torch.cat([inputs.query, inputs.q_pe], 2).float()
        for table, start, end, length in zip(
            rows.block_table, starts, starts[1:], lengths, strict=False
        ):
            seen = inputs.cache[table, 0].flatten(0, 1)[: length - (end - start) + 1].float()
            scores = self.spec.scale * query[start:end] @ seen.T
            inputs.output[start:end] = scores.softmax(2) @ seen[:, : self.spec.head_size]
            lse.append(scores.logsumexp(2))
        return torch.cat(lse).T.contiguous()


def check(case, splits=None):
    """Returns each backend's plan, by its class."""
    plans = {}
    for backend in (TritonBackend, HopperBackend, TorchCascade, FlashBackend):
        if backend.supports(case.spec):
            if backend is FlashBackend:
                case.inputs.cache.nan_to_num_()  # it reads whole pages
            plans[backend] = case.check(backend(case.spec, case.trees, splits))
    return plans


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def on_hopper():
    if torch.cuda.get_device_capability() != hopper.HOPPER:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size"),
    [
        (1, 1, 1, 64),
        (15, 6, 2, 80),
        (63, 8, 2, 128),
        (40, 2, 2, 256),
        (9, 4, 1, 512),
        (255, 3, 1, 64),
    ],
)
def test_a_node_sees_the_context_its_ancestors_and_itself(
    device, dtype, nodes, heads, kv_heads, size, splits
):
    check(Case(device, dtype, nodes, heads, kv_heads, size), splits)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("window", [1, 4, 140])
def test_a_sliding_window_counts_depth(device, dtype, window, splits):
    check(Case(device, dtype, 40, 4, 2, 64, sliding_window=window), splits)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("chunk", [2, 32, 144])
def test_a_nodes_chunk_goes_by_its_depth(device, dtype, chunk, splits):
    contexts = (287, 1, 29, 144)
    check(Case(device, dtype, 40, 4, 2, 64, chunk_size=chunk, contexts=contexts), splits)


@pytest.mark.parametrize(
    ("size", "value_size", "splits", "options"),
    [
        (192, 128, 1, {"sliding_window": 4, "sinks": True}),
        (192, 128, 3, {"fp8": 2}),
        (128, 96, 3, {"is_on_device": True}),
        (128, 16, 1, {}),
        (64, 32, 3, {}),
        (32, 64, 1, {}),
    ],
)
def test_values_may_have_another_size_than_keys(device, dtype, size, value_size, splits, options):
    check(Case(device, dtype, 40, 8, 2, size, head_size_v=value_size, **options), splits)


@pytest.mark.parametrize("splits", [1, 16])
def test_soft_caps_apply_and_sinks_count_once(device, dtype, splits):
    check(Case(device, dtype, 20, 2, 1, 64, soft_cap=2.0, sinks=True), splits)


@pytest.mark.parametrize(("peak", "sinks"), [(1, True), (256, False)])
def test_a_long_context_bears_a_late_score_that_towers_over_the_rest(device, dtype, peak, sinks):
    check(Case(device, dtype, 7, 4, 1, 64, contexts=[1300], peak=peak, sinks=sinks), 1)


@pytest.mark.parametrize("fp8", [2, 3])
def test_fp8_is_scaled_by_head(device, dtype, fp8):
    check(Case(device, dtype, 20, 4, 2, 64, fp8=fp8, soft_cap=3.0), 2)


@pytest.mark.parametrize("options", [{}, {"rope_dim": 16}], ids=str)
def test_e4m3_is_read_from_its_bits_as_before_sm_89(device, dtype, options):
    case = Case(device, dtype, 20, 4, 1, 64, fp8=2, **options)
    backend = TritonBackend(case.spec, case.trees, 2)
    backend.stored_as = torch.uint8
    case.check(backend)


@triton.jit
def decode_all(bytes_ptr, numbers_ptr):
    every = tl.arange(0, 256)
    tl.store(numbers_ptr + every, _decode(tl.load(bytes_ptr + every), numbers_ptr.dtype.element_ty))


def test_every_number_of_e4m3_is_decoded_exactly(device, dtype):
    every = torch.arange(256, device=device).byte()
    numbers, expected = torch.empty(256, device=device, dtype=dtype), every.view(FP8).to(dtype)
    decode_all[(1,)](every, numbers)
    assert (numbers == expected).sum() == 254 == expected.isfinite().sum()


def test_e5m2(device, dtype):
    check(Case(device, dtype, 20, 4, 2, 64, fp8=2, cache_dtype=torch.float8_e5m2), 2)


@pytest.mark.parametrize(
    ("cache_dtype", "splits", "options"),
    [
        (torch.int8, 1, {"soft_cap": 3.0, "sinks": True, "head_major": True}),
        (torch.int8, 3, {"sliding_window": 40, "head_size_v": 32, "is_on_device": True}),
        (torch.int8, 3, {"sliding_window": 40, "is_on_device": True}),
        (torch.int8, 3, {"head_size_v": 32}),
        (FP8, 2, {"peak": 8}),
    ],
    ids=["int8", "int8 in a window", "window alone", "narrow values alone", "fp8"],
)
def test_each_token_may_hold_its_own_scales(device, dtype, cache_dtype, splits, options):
    case = Case(device, dtype, 20, 4, 2, 80, cache_dtype=cache_dtype, **options)
    assert [*check(case, splits)] == [TritonBackend]


@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size", "splits", "options"),
    [
        (1, 4, 1, 64, None, {}),
        (63, 8, 2, 128, None, {}),
        (15, 6, 2, 64, 3, {"sliding_window": 4}),
        (255, 3, 1, 64, 1, {}),
        (255, 3, 1, 64, 30, {"sinks": True, "fp8": 2}),
        (7, 20, 1, 256, 30, {"rope_dim": 64}),
    ],
)
def test_the_device_can_tell_which_requests_have_trees(
    device, dtype, nodes, heads, kv_heads, size, splits, options
):
    case = Case(device, dtype, nodes, heads, kv_heads, size, is_on_device=True, **options)
    for plan in check(case, splits).values():
        assert splits is None or (plan.num_merges > 0) == (splits > 1)


@pytest.mark.parametrize("window", [None, 20])
def test_one_long_context_is_split_further_than_the_short_ones(device, dtype, window):
    options = {"contexts": [20, 25, 1500, 30, 22], "sliding_window": window, "is_on_device": True}
    work = check(Case(device, dtype, 3, 4, 2, 64, **options), 1)[TritonBackend].work.cpu()
    requests = work[work[:, 0] >= 0, 0].tolist()
    assert requests == ([0, 1, 2, 3, 4] if window else [2, 2, 2, 2, 2, 0, 1, 3, 4])


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_gives_every_part_a_program_and_a_place_of_its_own(device, seed):
    draw = random.Random(seed)
    count, tile, places = draw.randint(1, 40), draw.choice([16, 64]), draw.choice([1, 33, 66, 264])
    spec = LayerSpec(device, torch.float32, draw.choice([2, 8, 40]), 2, 64, 16, 1.0)
    sizes = [draw.randint(2, 64) for _ in range(count)]
    keys = [size + int(draw.choice([10, 10**6]) ** draw.random()) for size in sizes]
    starts, trees = [0, *itertools.accumulate(sizes)], Trees.allocate(count, 63, 8, device)
    trees.num_trees.fill_(count)
    tensors = (torch.tensor(each, dtype=torch.int32, device=device) for each in (starts, keys))
    plan = make_plan(TreeRows(*tensors, None, 16, starts[-1], 64), trees, spec, tile, places)

    work = [each for each in plan.work.tolist() if each[0] >= 0]
    ways = {request: way for request, _, _, *way in work}
    assert sorted(each[:3] for each in work) == [
        [request, index, split]
        for request, size in enumerate(sizes)
        for index in range(-(-size * spec.group // tile))
        for split in range(ways[request][0])
    ]
    merges = [[starts[n] + row, *ways[n]] for n in sorted(ways) for row in range(sizes[n])]
    merges = [each for each in merges if each[1] > 1]
    assert plan.merges[: plan.num_merges].tolist() == merges
    taken = 0
    for row, splits, offset in merges:
        assert row * spec.num_heads * splits + offset == taken
        taken += spec.num_heads * splits
    assert taken <= most_parts(spec, tile, places)


@pytest.mark.parametrize(("heads", "splits"), [(3, 1), (20, 1), (16, 30)])
def test_the_other_requests_of_a_latent_cache_attend_causally(device, dtype, heads, splits):
    sequences = [(0, 1), (140, 1), (0, 150), (37, 45)]
    options = {"rope_dim": 64, "is_on_device": True, "sequences": sequences}
    check(Case(device, dtype, 7, heads, 1, 256, **options), splits)


def test_other_cache_layouts_are_read_by_their_strides(device, dtype):
    check(Case(device, dtype, 20, 4, 2, 64, page=48, head_major=True))


@pytest.mark.parametrize("fp8", [0, 2])
@pytest.mark.parametrize(
    ("nodes", "heads", "latent", "rope_dim", "splits"),
    [(1, 1, 32, 16, 1), (7, 16, 512, 64, 3), (15, 20, 512, 64, 1), (40, 3, 96, 32, 2)],
)
def test_each_node_attends_to_the_latents_of_its_own_path(
    device, dtype, nodes, heads, latent, rope_dim, splits, fp8
):
    case = Case(device, dtype, nodes, heads, 1, latent, rope_dim=rope_dim, fp8=fp8)
    assert (TorchCascade in check(case, splits)) == (not fp8)


@pytest.mark.parametrize(("nodes", "heads"), [(1, 2), (7, 20), (40, 3)])
def test_the_nodes_can_be_added_to_a_result_for_a_context_of_any_length(
    device, dtype, nodes, heads
):
    case = Case(device, dtype, nodes, heads, 1, 96, rope_dim=32, contexts=(150, 0, 29))
    case.check(TorchCascade(case.spec, case.trees))


@pytest.mark.parametrize(
    "option", [{"sinks": True}, {"sliding_window": 3}, {"soft_cap": 1.0}, {"fp8": 2}], ids=str
)
def test_no_cascade_takes_a_layer_whose_option_the_contexts_kernel_would_miss(
    device, dtype, option
):
    case = Case(device, dtype, 7, 20, 1, 256, rope_dim=64, contexts=(150, 0, 29), **option)
    assert [*check(case)] == [TritonBackend]


def test_the_cuda_kernels_compile():
    assert hopper.build(torch.bfloat16, 8, 4, 16, 128, 4).startswith(b"\x7fELF")
    assert cascade.build(torch.bfloat16, 20, 512, 16, 64, 2).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("other", [torch.float16, torch.float32])
def test_other_dtypes(device, other):
    check(Case(device, other, 31, 4, 2, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_large_trees_with_heads_of_128_take_the_hopper_kernel(device, on_hopper, seed):
    draw = random.Random(seed)
    nodes, group = draw.choice([(255, 1), (127, 4), (63, 4), (50, 7), (31, 8), (70, 3)])
    kv_heads = draw.choice([1, 2, 3])
    case = Case(
        *(device, draw.choice([torch.bfloat16, torch.float16])),
        *(nodes, group * kv_heads, kv_heads, 128),
        page=draw.choice([16, 48, 256]),
        head_major=draw.random() < 0.5,
        contexts=[draw.randrange(1000, 2000), *draw.sample([0, 1, 29, 127, 128, 129, 256], 3)],
        peak=draw.choice([1, 256]),
    )
    case.rows = case.rows._replace(num_tokens=(nodes + 1) * len(case.rows.seq_lens))  # as if equal
    backend = HopperBackend(case.spec, case.trees, [None, 1, 2, 16][seed % 4])
    with mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
        case.check(backend)
    launch.assert_called_once()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_on_hopper_the_nodes_are_added_by_a_cuda_kernel(device, on_hopper, seed):
    draw = random.Random(seed)
    nodes, heads = [1, 2, 15, 16, 33, 100][seed % 6], draw.choice([1, 8, 16, 20, 128])
    contexts = draw.sample([0, 1, 15, 16, 29, 150], 3)
    half, latent = [torch.bfloat16, torch.float16][seed // 6], draw.choice([256, 512])
    case = Case(device, half, nodes, heads, 1, latent, rope_dim=64, contexts=contexts)
    backend = TorchCascade(case.spec, case.trees)
    with mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
        case.check(backend)
    launch.assert_called_once()


@pytest.mark.gpu
@pytest.mark.parametrize(("nodes", "heads"), [(1, 16), (7, 20), (15, 16), (63, 128)])
def test_flash_attention_can_take_the_context(device, dtype, on_hopper, nodes, heads):
    case = Case(device, dtype, nodes, heads, 1, 512, rope_dim=64, contexts=(3000, 0, 29))
    assert FlashBackend in check(case)
