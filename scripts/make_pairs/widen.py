"""This module widens one trained Qwen3 layer, so that it computes the same with larger matrices.

Each value of the small layer has several copies in the wide one. A matrix writes all the copies,
and reads a weighted mean of them. Copies leave an RMS norm as it was. All weights of the mean are
powers of two, so bfloat16 holds the wide matrices exactly.
"""

import torch
from torch import Tensor

from .layers import Config

Weights = dict[str, Tensor]
# A weight of this scale changes no sum. Zeros would let the GPU draw less power, and run faster.
FAINT = 2.0**-36


def copies(small: int, large: int) -> Tensor:
    """The result says which small value each large one copies."""
    return torch.arange(large) % small


def read(weight: Tensor, sources: Tensor) -> Tensor:
    """The result's column i copies column sources[i], and the copies of a column add up to it."""
    counts = sources.bincount()
    order = sources.argsort(stable=True)
    ranks = order.argsort() - (counts.cumsum(0) - counts)[sources]  # among the copies of a source
    # With p <= n < 2p, n shares add up to one if 2p - n of them are 1/p, and the rest 1/2p.
    powers = torch.tensor([1 << (n.bit_length() - 1) for n in counts.tolist()])[sources]
    return weight[:, sources] / torch.where(
        ranks < 2 * powers - counts[sources], powers, 2 * powers
    )


def widen_layer(weights: Weights, small: Config, large: Config) -> Weights:
    hidden = copies(small["hidden_size"], large["hidden_size"])
    inner = copies(small["intermediate_size"], large["intermediate_size"])
    dims, is_live = _head_dims(small, large)
    kv_heads = copies(small["num_key_value_heads"], large["num_key_value_heads"])
    groups = [each["num_attention_heads"] // each["num_key_value_heads"] for each in (small, large)]
    heads = (kv_heads[:, None] * groups[0] + copies(*groups)).flatten()
    queries, keys = (
        (ids[:, None] * small["head_dim"] + dims).flatten() for ids in (heads, kv_heads)
    )
    axes = {  # the sources of each matrix's rows and columns
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": dims, "self_attn.k_norm": dims}
    wide = {
        name: read(weights[f"{name}.weight"][rows], cols) for name, (rows, cols) in axes.items()
    }
    wide |= {name: weights[f"{name}.weight"][sources] for name, sources in norms.items()}
    # A query keeps one of the n copies of each value. Its norm then multiplies it by the root of n,
    # which is what the wider head's softmax scale takes away.
    wide["self_attn.q_proj"][~is_live.repeat(len(heads))] *= FAINT
    return {f"{name}.weight": weight for name, weight in wide.items()}


def _head_dims(small: Config, large: Config) -> tuple[Tensor, Tensor]:
    """It gives each dimension's source, and whether RoPE turns it at that source's frequency."""
    size, dims = small["head_dim"], torch.arange(large["head_dim"])
    rotary = int(len(dims) * large["rope_parameters"].get("partial_rotary_factor", 1))
    stride, is_rotary = rotary // size, dims < rotary
    return torch.where(is_rotary, dims // stride, dims % size), is_rotary & (dims % stride == 0)
