"""vLLM samples by adding Gumbel noise to the target's logits.

It depends only on the seed, the position and the token. So the builders can rank drafts with the
noise that the target will use, and verification can sample what vLLM would without drafts.

Mirrors vllm.v1.worker.gpu.sample.gumbel.gumbel_noised_argmax
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Noise(NamedTuple):
    """The engine samples with these when it does not speculate."""

    argmax: Any  # vLLM's gumbel_noised_argmax, a Triton function
    temperatures: Tensor  # [max_num_reqs]; 0 is greedy. The logits are divided by it already.
    seeds: Tensor  # [max_num_reqs]
    use_fp64: bool


@triton.jit
def gumbel_noise(
    token: tl.tensor,  # [rows or 1, tokens]
    seed: tl.tensor,  # these two: [rows, 1], or scalars
    position: tl.tensor,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> tl.tensor:
    """The target adds this same noise to its logits."""
    zeros = tl.zeros((token + position).shape, tl.float32)[None, :, :]
    by_row = tl.zeros([1, zeros.shape[1], 1], tl.int64)
    # The maximum over a new axis of one entry is the noise itself.
    noise, _ = NOISED_ARGMAX(
        zeros,
        token[None, :, :],
        True,
        by_row + seed,
        by_row + position,
        1.0,
        IS_DRAFTING=False,
        USE_FP64=USE_FP64,
        APPLY_TEMPERATURE=False,
    )
    return noise
