"""The families whose indexers have top-k kernels of their own get the stable one too."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import indexer_topk

from graft import hooks
from graft.engine.state import SelectorState
from graft.topk import stable_topk
from graft.topk.blocks import select_blocks
from tests.engines import engine, greedy, random_prompts
from tests.latent_models import SELECTED
from tests.topk.test_stable_topk import reference

pytestmark = pytest.mark.emulated


@pytest.fixture
def tied(monkeypatch, device):
    """Scores with many ties and their rows' ends, in an engine that has the stable top-k."""
    state = SelectorState(stable_topk, select_blocks)
    monkeypatch.setattr(SelectorState, "find", lambda owner=None: state)
    torch.manual_seed(0)
    return torch.randn(4, 90).round(), torch.tensor([90, 70, 9, 0], dtype=torch.int32)


def test_qwens_blocks(tied):
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer

    out = torch.zeros(4, 16, dtype=torch.int32)
    qsa_indexer._topk(*tied, 64, 4, out, None, "auto", prefill=True)
    assert out.tolist() == reference(tied[0], [0] * 4, tied[1], 16)


def test_deepseeks_candidates_on_blackwell(tied, monkeypatch):
    monkeypatch.setattr(indexer_topk, "get_deep_select_stride_requirement", lambda: (4, 4))
    scores, out = tied[0].bfloat16(), torch.zeros(6, 16, dtype=torch.int32)
    indexer_topk.deep_select_topk(scores, 16, end=tied[1], output_idx=out)
    assert out[:4].tolist() == reference(scores.float(), [0] * 4, tied[1], 16)


def test_minimaxs_blocks_include_the_first_and_the_last(tied, monkeypatch):
    from vllm.models.minimax_m3.nvidia import indexer_flashinfer as module

    scores, ends = torch.stack([tied[0], -tied[0]]), tied[1]  # [heads, rows, blocks]
    metadata = object.__new__(module.MiniMaxM3IndexerFlashInferMetadata)
    vars(metadata).update(num_actual_tokens=4, num_prefills=0, num_valid_pages=ends, max_k_tiles=90)
    context = SimpleNamespace(attn_metadata={"cache": metadata})
    monkeypatch.setattr(module, "get_forward_context", lambda: context)
    monkeypatch.setattr(module, "msa_proxy_score", lambda *args, **kwargs: scores.mT.contiguous())
    indexer = SimpleNamespace(
        index_cache=SimpleNamespace(prefix="cache", kv_cache=torch.zeros(1, module.PAGE_SIZE, 8)),
        topk_indices_buffer=torch.zeros(5, 2, 16, dtype=torch.int32),
        **{"num_index_heads": 2, "index_head_dim": 8},
        **{"topk_blocks": 16, "init_blocks": 1, "local_blocks": 2},
    )
    module.MiniMaxM3IndexerFlashInferImpl.forward(indexer, torch.zeros(4, 16))

    for row, end in enumerate(ends.tolist()):
        scores[:, row, [0, end - 2, end - 1]] = 99
    for head in range(2):
        found = indexer.topk_indices_buffer[:4, head].tolist()
        assert found == reference(scores[head], [0] * 4, ends, 16)


def test_nothing_changes_with_the_feature_off():
    assert not hooks.topk_blocks(None, None, 1, 1, None)


def test_every_selection_of_glm_flash_is_the_stable_ones(models, monkeypatch):
    from vllm import _custom_ops

    arguments = {"settings": {"stable_topk": 1}, "language_model_only": True}
    with engine(models.glm_flash_with_mtp, **arguments) as started:
        for stock in ("top_k_per_row_prefill", "top_k_per_row_decode"):
            monkeypatch.setattr(_custom_ops, stock, None)
        run = started.generate(random_prompts(2 * SELECTED), greedy(4))
    monkeypatch.undo()
    with engine(models.glm_flash_with_mtp, language_model_only=True) as plain:
        assert run.tokens == plain.generate(random_prompts(2 * SELECTED), greedy(4)).tokens
