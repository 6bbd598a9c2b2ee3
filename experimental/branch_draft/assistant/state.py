"""The assistant's kernel takes these tuples. Fields in capitals are `tl.constexpr`."""

from typing import Any, NamedTuple

from torch import Tensor


class Layer(NamedTuple):
    input_norm: Tensor
    query: Tensor  # [heads * HEAD, hidden]
    query_norm: Tensor
    rotations: Tensor  # [positions, HEAD]: cosines, then sines
    cache: Tensor  # the target's: [pages, KV heads, PAGE, K and V]
    output: Tensor  # [hidden, heads * HEAD]
    attention_norm: Tensor
    mlp_input_norm: Tensor
    gate_and_up: Tensor  # [2 * INNER, hidden]
    down: Tensor  # [hidden, INNER]
    mlp_norm: Tensor
    scalar: Tensor
    HEAD: Any
    SHARING: Any  # heads that read one KV head
    INNER: Any
    WINDOW: Any  # or 0
    PAGE: Any
    PAGE_STRIDE: Any
    KV_HEAD_STRIDE: Any
    TOKEN_STRIDE: Any


class Model(NamedTuple):
    embeddings: Tensor  # the target's: [vocabulary, BACKBONE]
    embedding_scale: Tensor
    pre_projection: Tensor  # [HIDDEN, 2 * BACKBONE]
    layers: tuple[Layer, ...]
    norm: Tensor
    post_projection: Tensor  # [BACKBONE, HIDDEN]
    centroids: Tensor  # [CENTROIDS, HIDDEN]
    members: Tensor  # [CENTROIDS * MEMBERS]: each centroid's tokens
    head: Tensor  # [vocabulary, HIDDEN]
    is_suppressed: Tensor  # [vocabulary]
    HIDDEN: Any
    BACKBONE: Any
    HEADS: Any
    CENTROIDS: Any
    MEMBERS: Any
    OPENED: Any  # centroids whose tokens are scored
    EPSILON: Any


class Batch(NamedTuple):
    """The target's step has each accepted path at the front of its request's rows."""

    hidden_states: Tensor  # [rows, BACKBONE]
    query_start_loc: Tensor  # [requests + 1]
    lengths: Tensor  # [requests], with the rejected rows
    rejected: Tensor  # [requests]
    idx_mapping: Tensor  # [requests]
    last_tokens: Tensor  # [max_num_reqs]
    tables: tuple[Tensor, ...]  # for each layer: [requests, pages]
    table_strides: tuple[int, ...]


class Scratch(NamedTuple):
    """One phase of a lane leaves these float32 buffers for the next."""

    entry: Tensor  # [HIDDEN]
    queries: Tensor  # [heads, HEAD]
    attended: Tensor  # [heads, splits, HEAD]
    lse: Tensor  # [heads, splits]
    outputs: Tensor  # [heads, HIDDEN], to be added up
    downs: Tensor  # [TILES, HIDDEN], to be added up
    centroid_scores: Tensor  # [CENTROIDS]
    logits: Tensor  # [OPENED * MEMBERS]
    tokens: Tensor  # [OPENED * MEMBERS]; exact, since a vocabulary is under 2**24
