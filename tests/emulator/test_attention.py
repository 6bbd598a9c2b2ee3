"""The stand-in for attention masks images as vLLM's own Triton kernel does."""

import pytest
import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

from graft.emulator.attention import _attend

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(("window", "is_clamped"), [(-1, False), (9, False), (3, True)])
def test_an_images_tokens_see_each_other(device, window, is_clamped):
    torch.manual_seed(0)
    inputs = {
        "q": torch.randn(17, 2, 32),
        "k": torch.randn(2, 16, 1, 32),
        "v": torch.randn(2, 16, 1, 32),
        "cu_seqlens_q": torch.tensor([0, 3, 17]).int(),
        "seqused_k": torch.tensor([3, 16]).int(),
        "block_table": torch.tensor([[1], [0]]).int(),
        "mm_prefix_range": torch.tensor([[[0, 0], [0, 0]], [[3, 10], [12, 14]]]).int(),
        "mm_prefix_clamp_sliding_window": is_clamped,
        "window_size": (window, 0 if window >= 0 else -1),
        "max_seqlen_q": 14,
        "max_seqlen_k": 16,
        "softmax_scale": 0.2,
        "causal": True,
        "softcap": 0,
        "chunk_lookback": -1,
        **dict.fromkeys(("k_descale", "v_descale"), torch.ones(2, 1)),
        **dict.fromkeys(("q_descale", "sinks", "alibi_slopes")),
    }
    ours, theirs = torch.zeros(2, 17, 2, 32)
    _attend(out=ours, **inputs)
    unified_attention(out=theirs, **inputs)
    torch.testing.assert_close(ours, theirs)
