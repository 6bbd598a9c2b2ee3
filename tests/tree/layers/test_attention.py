import random
from unittest import mock

import pytest
import torch

from graft.experimental.tree.layers.attention import hopper
from graft.experimental.tree.layers.attention.kernel import tree_attention
from tests.tree.random_trees import path_to, random_batch

FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def reference(query, keys, values, parents, scale, window=None, soft_cap=0.0, sinks=None):
    """Each node alone, as the last token of a plain sequence."""
    context, groups = len(keys) - len(parents), (keys.shape[1], -1)
    rows = []
    for node in range(len(parents)):
        seen = [*range(context), *(context + step for step in path_to(parents, node))]
        seen = seen[-window:] if window else seen
        seen = torch.tensor(seen)
        scores = torch.einsum("hgd,khd->hgk", query[node].unflatten(0, groups), keys[seen]) * scale
        scores = scores.flatten(0, 1)
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        scores = scores if sinks is None else torch.cat([scores, sinks.cpu()[:, None]], 1)
        weights = scores.softmax(1)[:, : len(seen)].unflatten(0, groups)
        rows.append(torch.einsum("hgk,khd->hgd", weights, values[seen]).flatten(0, 1))
    return torch.stack(rows)


def check(
    device, dtype, nodes, heads, kv_heads, size, splits, page=16, head_major=False, fp8=0, **options
):
    """`fp8` is 2 for keys and values in fp8, and 3 for the query too."""
    torch.manual_seed(nodes)
    contexts, peak = options.pop("contexts", [150, 1, 29]), options.pop("peak", 1)
    plans = options.pop("plans", None)
    batch = random_batch(device, nodes, nodes, contexts)
    pages = (max(contexts) + nodes) // page + 1
    table = torch.randperm(len(contexts) * pages, device=device).view(-1, pages).int()
    # Whatever a node must not read is NaN.
    cache = torch.full((table.numel(), page, kv_heads, 2 * size), torch.nan, device=device).to(
        dtype
    )
    cache = cache.transpose(1, 2).contiguous() if head_major else cache.transpose(1, 2)
    rows = len(batch.positions)
    query = torch.randn(rows, heads + 2, size, device=device).to(dtype)[:, :heads]
    scales = [torch.rand(kv_heads, device=device) + 0.5 for _ in range(fp8)]
    value_scale, key_scale, query_scale = [*scales, *torch.ones(3, kv_heads, device=device)][:3]
    query = query.to(FP8) if fp8 == 3 else query
    true_query = query.float() * query_scale.repeat_interleave(heads // kv_heads)[:, None]
    if options.get("sinks"):
        options["sinks"] = torch.randn(heads, device=device)

    expected, lengths = [], []
    for request, start, parents in batch.requests():
        lengths.append(contexts[request] + len(parents))
        kv = torch.randn(lengths[-1], kv_heads, 2 * size, device=device).to(dtype)
        kv[len(kv) // 2, :, :size] *= peak
        kv = kv.to(FP8).to(dtype) if fp8 else kv
        evicted = max(0, contexts[request] + 1 - options.get("window", 10**6))
        position = torch.arange(evicted, lengths[-1], device=device)
        cache[table[request, position // page], :, position % page] = kv[evicted:]
        keys, values = kv.float().split(size, -1)
        keys, values = keys * key_scale[:, None], values * value_scale[:, None]
        inputs = (part.cpu() for part in (true_query[start:], keys, values))
        expected.append(reference(*inputs, parents, 0.2, **options))

    # A CUDA graph pads the batch with requests that have no rows.
    row_starts = torch.cat([batch.row_starts, batch.row_starts[-1:]])
    lengths = torch.tensor([*lengths, 0], dtype=torch.int32, device=device)
    if plans is not None:  # that request is a prefill instead, whose rows must be left alone
        row_starts[-1] += 70
        query = torch.cat([query.float(), query.new_zeros(70, heads, size).float()]).to(query.dtype)
        expected.append(torch.full((70, heads, size), torch.nan))
    output = torch.full(query.shape, torch.nan, dtype=dtype, device=device)
    arguments = (
        query,
        cache.to(FP8) if fp8 else cache,
        output,
        table,
        row_starts,
        lengths,
        batch.trees,
    )
    options |= {"splits": splits, "scales": tuple(scales), "plans": plans}
    tree_attention(*arguments, scale=0.2, **options)
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        output.float().cpu(), torch.cat(expected), atol=tolerance, rtol=tolerance, equal_nan=True
    )


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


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
    check(device, dtype, nodes, heads, kv_heads, size, splits)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("window", [1, 4, 140])
def test_a_sliding_window_counts_depth(device, dtype, window, splits):
    check(device, dtype, 40, 4, 2, 64, splits, window=window)


@pytest.mark.parametrize("splits", [1, 16])
def test_soft_caps_apply_and_sinks_count_once(device, dtype, splits):
    check(device, dtype, 20, 2, 1, 64, splits, soft_cap=2.0, sinks=True)


@pytest.mark.parametrize(("peak", "sinks"), [(1, True), (256, False)])
def test_a_long_context_bears_a_late_score_that_towers_over_the_rest(device, dtype, peak, sinks):
    options = {"sinks": True} if sinks else {}
    check(device, dtype, 7, 4, 1, 64, 1, contexts=[1300], peak=peak, **options)


@pytest.mark.parametrize("fp8", [2, 3])
def test_fp8_is_scaled_by_head(device, dtype, fp8):
    check(device, dtype, 20, 4, 2, 64, 2, fp8=fp8, soft_cap=3.0)


@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "splits", "options"),
    [
        (1, 4, 1, None, {}),
        (63, 8, 2, None, {}),
        (15, 6, 2, 3, {"window": 4}),
        (255, 3, 1, 1, {}),
        (255, 3, 1, 30, {"sinks": True, "fp8": 2}),
    ],
)
def test_the_device_can_tell_which_requests_have_trees(
    device, dtype, nodes, heads, kv_heads, splits, options
):
    plans = {}
    check(device, dtype, nodes, heads, kv_heads, 64, splits, plans=plans, **options)
    (plan,) = plans.values()
    assert splits is None or (plan.totals[0] > 1) == (splits > 1)


def test_other_cache_layouts_are_read_by_their_strides(device, dtype):
    check(device, dtype, 20, 4, 2, 64, None, page=48, head_major=True)


@pytest.mark.gpu
@pytest.mark.parametrize("other", [torch.float16, torch.float32])
def test_other_dtypes(device, other):
    check(device, other, 31, 4, 2, 64, None)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_large_trees_with_heads_of_128_take_the_hopper_kernel(device, seed):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    draw = random.Random(seed)
    nodes, group = draw.choice([(255, 1), (127, 4), (63, 4), (50, 7), (31, 8), (70, 3)])
    kv_heads = draw.choice([1, 2, 3])
    with mock.patch.object(hopper, "launch", wraps=hopper.launch) as launch:
        check(
            device,
            draw.choice([torch.bfloat16, torch.float16]),
            *(nodes, group * kv_heads, kv_heads, 128),
            splits=[None, 1, 2, 16][seed % 4],
            page=draw.choice([16, 48, 256]),
            head_major=draw.random() < 0.5,
            contexts=[draw.randrange(1000, 2000), *draw.sample([0, 1, 29, 127, 128, 129, 256], 3)],
            peak=draw.choice([1, 256]),
        )
    launch.assert_called_once()


def test_the_hopper_kernel_compiles():
    assert hopper.build(torch.bfloat16, 8, 4, 16, 128, 4).startswith(b"\x7fELF")
