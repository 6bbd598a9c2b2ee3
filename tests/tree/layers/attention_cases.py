"""A random batch of trees on a paged cache, and what each node's attention must be."""

import torch

from graft.experimental.tree.layers.attention.backend import Inputs, LayerSpec, Scales
from graft.experimental.tree.layers.rows import TreeRows
from tests.tree.random_trees import path_to, random_batch

FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def first_visible(position, spec):
    if spec.chunk_size:
        return position - position % spec.chunk_size
    return max(0, position + 1 - (spec.sliding_window or 10**6))


def reference(query, keys, values, parents, spec):
    """Each node alone, as the last token of a plain sequence."""
    context, groups, cap = len(keys) - len(parents), (keys.shape[1], -1), spec.soft_cap
    rows = []
    for node in range(len(parents)):
        seen = [*range(context), *(context + step for step in path_to(parents, node))]
        seen = torch.tensor(seen[first_visible(len(seen) - 1, spec) :])
        scores = torch.einsum("hgd,khd->hgk", query[node].unflatten(0, groups), keys[seen])
        scores = spec.scale * scores.flatten(0, 1)
        scores = cap * (scores / cap).tanh() if cap else scores
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks.cpu()[:, None]], 1)
        weights = scores.softmax(1)[:, : len(seen)].unflatten(0, groups)
        rows.append(torch.einsum("hgk,khd->hgd", weights, values[seen]).flatten(0, 1))
    return torch.stack(rows)


def scaled_by_token(cache, size, dtype):
    """The cache in 8 bits with each key's and value's scale behind it, and what that stands for."""
    stored, true = [], []
    for part in cache.float().tensor_split([size], -1):
        scale = part.abs().amax(-1, keepdim=True) / 127
        numbers = (part / scale).round().nan_to_num().to(dtype)
        stored += [
            numbers.view(torch.uint8),
            scale.flatten().view(torch.uint8).view(*part.shape[:-1], 4),
        ]
        true.append(numbers.float() * scale)
    return torch.cat(stored, -1), torch.cat(true, -1)


class Case:
    """A `rope_dim` makes the cache latent. `fp8` is 2 for the cache, 3 for the query too.

    A `cache_dtype` with no `fp8` is scaled by token.
    """

    def __init__(
        self,
        device,
        dtype,
        nodes,
        heads,
        kv_heads,
        size,
        page=16,
        head_major=False,
        fp8=0,
        contexts=(150, 1, 29),
        peak=1,
        sinks=False,
        is_on_device=False,
        sequences=(),  # the context and the rows of each request after the trees
        **options,
    ):
        torch.manual_seed(nodes)
        rope, options = options.get("rope_dim", 0), {"cache_dtype": FP8 if fp8 else None} | options
        scales = [torch.rand(kv_heads, device=device) + 0.5 for _ in range(3)]
        scales[0] = scales[1] if rope else scales[0]
        self.spec = spec = LayerSpec(
            *(device, dtype, heads, kv_heads, size, page, 0.1 if rope else 0.2),
            sinks=torch.randn(heads, device=device) + 4 * bool(rope) if sinks else None,
            scales=Scales(*scales) if fp8 else None,
            **options,
        )
        value_scale, key_scale, query_scale = [*scales[:fp8], *torch.ones(3, 1, device=device)][:3]
        batch = random_batch(device, nodes, nodes, contexts, spare=2 + len(sequences))
        requests, starts = [*batch.requests()], batch.query_start_loc.tolist()
        for context, rows in sequences:
            requests.append((len(requests), starts[-1], [0, *range(rows - 1)]))
            starts, contexts = [*starts, starts[-1] + rows], [*contexts, context]
        assert len(batch.trees.idx_mapping) > len(contexts)  # the kernel reads each request's slot
        longest = max([max(contexts) + nodes, *map(sum, sequences)])
        pages, width = longest // page + 1, size + (rope or spec.value_size)
        table = torch.randperm(len(contexts) * pages, device=device).view(-1, pages).int()
        # Whatever a node must not read is NaN.
        cache = torch.full((table.numel(), page, kv_heads, width), torch.nan, device=device)
        if spec.is_scaled_by_token:
            cache = scaled_by_token(cache, size, spec.cache_dtype)[0].transpose(1, 2)
        else:
            cache = cache.to(dtype).transpose(1, 2)
        cache = cache.contiguous() if head_major else cache
        # In a graph that serves any batch, a prefill follows, whose rows must be left alone.
        others = 70 * is_on_device * (not sequences)
        query = torch.randn(starts[-1] + others, heads + 2, size + rope, device=device)
        query = query.to(FP8 if fp8 == 3 else dtype)[:, :heads]
        true_query = (
            query.float() * query_scale.repeat_interleave(heads // len(query_scale))[:, None]
        )

        expected, lengths = [], []
        for request, start, parents in requests:
            lengths.append(contexts[request] + len(parents))
            kv = torch.randn(lengths[-1], kv_heads, width, device=device).to(dtype)
            kv[len(kv) // 2, :, :size] *= peak
            stored = kv = kv.to(spec.cache_dtype).to(dtype) if fp8 else kv
            if spec.is_scaled_by_token:
                stored, kv = scaled_by_token(kv, size, spec.cache_dtype)
            evicted = first_visible(contexts[request], spec)
            position = torch.arange(evicted, lengths[-1], device=device)
            cache[table[request, position // page], :, position % page] = stored[evicted:]
            keys, values = (kv, kv[..., :size]) if rope else kv.tensor_split([size], -1)
            keys, values = keys.float() * key_scale[:, None], values.float() * value_scale[:, None]
            inputs = (part.cpu() for part in (true_query[start:], keys, values))
            expected.append(reference(*inputs, parents, spec))
        untouched = torch.full((others, heads, spec.value_size), torch.nan)
        self.expected = torch.cat([*expected, untouched])

        # A CUDA graph pads the batch with requests that have no rows.
        self.rows = TreeRows(
            torch.tensor([*starts, starts[-1] + others], dtype=torch.int32, device=device),
            torch.tensor([*lengths, 0], dtype=torch.int32, device=device),
            torch.cat([table, table[:1]]),
            *(page, len(query), nodes + 1),
            is_on_device=is_on_device,
            has_sequences=bool(sequences),
        )
        output = torch.empty(len(query), heads, spec.value_size, dtype=dtype, device=device)
        cache = cache.to(spec.cache_dtype).view(torch.uint8) if fp8 else cache
        q_pe = query[..., size:] if rope else None
        self.inputs, self.trees = Inputs(query[..., :size], cache, output, q_pe), batch.trees

    def check(self, backend):
        """Returns the backend's plan."""
        output, limit = self.inputs.output.fill_(torch.nan), TOLERANCE[self.spec.dtype]
        backend.run(self.inputs, self.rows, plan := backend.plan(self.rows))
        torch.testing.assert_close(
            output.float().cpu(), self.expected, atol=limit, rtol=limit, equal_nan=True
        )
        return plan
