"""A random assistant over a random paged KV cache, and its step in plain torch."""

import torch
import triton.language as tl
from torch.nn.functional import gelu, rms_norm

from graft.experimental.branch_draft.assistant.state import Batch, Layer, Model

PAGE = 16


def _constants(**values):
    return {name: tl.constexpr(value) for name, value in values.items()}


def random_case(device, dtype, lengths, hidden, backbone, inner, heads, layers, head):
    """`layers`: each one's head size, KV heads and window. `head`: centroids, members, opened."""
    centroids, members, opened = head
    vocabulary, pages = centroids * members, max(lengths) // PAGE + 1

    def matrix(rows, columns):
        return (torch.randn(rows, columns, device=device) / columns**0.5).to(dtype)

    def norm(size=hidden, scale=1.0):
        return (scale * (1 + 0.2 * torch.randn(size, device=device))).to(dtype)

    def layer(size, kv_heads, window):
        table = torch.randperm(len(lengths) * pages, device=device).view(-1, pages).int()
        # Whatever a step must not read is NaN.
        cache = torch.full((table.numel(), PAGE, kv_heads, 2 * size), torch.nan, device=device)
        for request, length in enumerate(lengths):
            key = torch.arange(max(0, length - (window or length)), length, device=device)
            kv = torch.randn(len(key), kv_heads, 2 * size, device=device)
            cache[table[request, key // PAGE], key % PAGE] = kv
        cache = cache.to(dtype).transpose(1, 2)
        angles = 7 * torch.rand(max(lengths), size // 2, device=device)
        rotations = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
        strides = dict(zip(Layer._fields[-3:], cache.stride()[:3], strict=True))
        sizes = {"HEAD": size, "SHARING": heads // kv_heads, "INNER": inner, "WINDOW": window}
        attention = (matrix(heads * size, hidden), norm(size, 2 / size**0.5), rotations, cache)
        mlp = (norm(), matrix(2 * inner, hidden), matrix(hidden, inner), norm())
        return table, Layer(
            *(norm(), *attention, matrix(hidden, heads * size), norm(), *mlp, norm(1, 0.8)),
            **_constants(**sizes, PAGE=PAGE, **strides),
        )

    tables, layers = zip(*(layer(*each) for each in layers), strict=True)
    model = Model(
        *(matrix(vocabulary, backbone), norm(1, backbone**0.5), matrix(hidden, 2 * backbone)),
        *(layers, norm(), matrix(backbone, hidden), matrix(centroids, hidden)),
        members=torch.randperm(vocabulary, device=device),
        head=2 * matrix(vocabulary, hidden),
        is_suppressed=torch.rand(vocabulary, device=device) < 0.1,
        **_constants(HIDDEN=hidden, BACKBONE=backbone, HEADS=heads, EPSILON=1e-6),
        **_constants(CENTROIDS=centroids, MEMBERS=members, OPENED=opened),
    )
    requests = len(lengths)
    rejected = torch.randint(3, (requests,), device=device).int()
    return model, Batch(
        hidden_states=torch.randn(3 * requests, backbone, device=device).to(dtype),
        query_start_loc=3 * torch.arange(requests + 1, device=device).int(),
        lengths=rejected + rejected.new_tensor(lengths),
        rejected=rejected,
        idx_mapping=torch.randperm(requests, device=device),
        last_tokens=torch.randint(vocabulary, (requests,), device=device),
        tables=tables,
        table_strides=(pages,) * len(tables),
    )


def reference_step(model, batch, request, token, state):
    """Every token's logit, or -inf, and the state that the next step continues."""

    def norm(vector, weight):
        return rms_norm(vector, weight.shape, weight.float(), model.EPSILON.value)

    length = int(batch.lengths[request] - batch.rejected[request])
    embedding = model.embeddings[token].float() * model.embedding_scale
    hidden = model.pre_projection.float() @ torch.cat([embedding, state.float()])
    for layer, table in zip(model.layers, batch.tables, strict=True):
        query = (layer.query.float() @ norm(hidden, layer.input_norm)).view(model.HEADS.value, -1)
        low, high = norm(query, layer.query_norm).chunk(2, 1)
        cosine, sine = layer.rotations[length - 1].chunk(2)
        query = torch.cat([low * cosine - high * sine, high * cosine + low * sine], 1)
        kv = layer.cache[table[request]].transpose(1, 2).flatten(0, 1)[:length]
        kv = kv[-layer.WINDOW.value :].float().repeat_interleave(layer.SHARING.value, 1)
        keys, values = kv.chunk(2, 2)
        weights = (keys * query).sum(2, keepdim=True).softmax(0)
        output = layer.output.float() @ (weights * values).sum(0).flatten()
        hidden = hidden + norm(output, layer.attention_norm)
        gate, up = (layer.gate_and_up.float() @ norm(hidden, layer.mlp_input_norm)).chunk(2)
        output = layer.down.float() @ (gelu(gate, approximate="tanh") * up)
        hidden = (hidden + norm(output, layer.mlp_norm)) * layer.scalar
    hidden = norm(hidden, model.norm)
    opened = (model.centroids.float() @ hidden).topk(model.OPENED.value).indices
    scored = model.members.view(model.CENTROIDS.value, -1)[opened].flatten()
    logits = hidden.new_full(model.members.shape, -torch.inf)
    logits[scored] = model.head[scored].float() @ hidden
    state = (model.post_projection.float() @ hidden).to(model.head.dtype)
    return logits.masked_fill(model.is_suppressed, -torch.inf), state
