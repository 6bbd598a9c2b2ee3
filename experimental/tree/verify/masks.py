"""Each node's mask is applied to its logits. The walk cannot reach a node that has none."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv, next_power_of_2
from ..trees import Trees

# No sample matches this token. Unlike a dead node, its node still counts as verified and rejected.
UNREACHABLE = tl.constexpr(2**30)


class DeviceMasks(NamedTuple):
    """A step's masks have this form on the GPU."""

    bits: Tensor  # [masks, words]
    of_node: Tensor  # [masked requests, nodes]: each node's row of `bits`; negative for none
    requests: Tensor  # [masked requests]: each one's index in the batch
    hints: Tensor | None = None  # [masked requests, tokens]: the text that the grammar will force
    grammars: Tensor | None = None  # [requests]: a number for each one's grammar, or 0 for none


@triton.jit(
    do_not_specialize=["logits_stride", "width"],
    do_not_specialize_on_alignment=["cu_num_logits_ptr", "idx_mapping_ptr"],
)
def _mask_kernel(
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    bits_ptr: tl.tensor,
    bits_stride: tl.tensor,
    of_node_ptr: tl.tensor,
    width: tl.tensor,
    requests_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    SIZE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.load(requests_ptr + tl.program_id(0))
    start = tl.load(cu_num_logits_ptr + request).to(tl.int64)
    node = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    # The device may verify fewer nodes than the host has masks for.
    is_verified = (node < width) & (node < tl.load(cu_num_logits_ptr + request + 1) - start)
    mask = tl.load(of_node_ptr + tl.program_id(0) * width + node, is_verified, -1).to(tl.int64)

    token = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_judged = (mask >= 0) & (token < VOCABULARY)
    word = tl.load(bits_ptr + mask * bits_stride + token // 32, is_judged, -1)
    is_forbidden = is_judged & (((word >> (token % 32)) & 1) == 0)
    tl.store(logits_ptr + (start + node) * logits_stride + token, float("-inf"), is_forbidden)

    if tl.program_id(2) == 0:
        own = tokens_ptr + tl.load(idx_mapping_ptr + request) * SIZE + node
        tl.store(own, UNREACHABLE, tl.load(own, is_verified & (mask < 0), -1) >= 0)


def apply_masks(
    logits: Tensor,  # [rows, vocabulary], changed in place
    masks: DeviceMasks,
    cu_num_logits: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    trees: Trees,  # after `place`
) -> None:
    bits, of_node, requests = masks.bits, masks.of_node, masks.requests
    assert logits.stride(1) == 1 and of_node.is_contiguous()
    vocabulary, width = logits.shape[1], of_node.shape[1]
    tile_rows, block = (1, 4096) if logits.is_cuda else (32, 16384)
    block = min(block, next_power_of_2(vocabulary))
    _mask_kernel[(len(requests), cdiv(width, tile_rows), cdiv(vocabulary, block))](
        logits,
        logits.stride(0),
        bits,
        bits.stride(0),
        of_node,
        width,
        requests,
        cu_num_logits,
        idx_mapping,
        trees.tokens,
        SIZE=trees.size,
        VOCABULARY=vocabulary,
        ROWS=tile_rows,
        BLOCK=block,
    )
