import pytest
import torch


@pytest.fixture
def routes(monkeypatch):
    """Records the routes that reach the experts, and fills a dead row's output with NaN."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    seen, apply = [], TritonExperts.apply

    def spy(self, *, output, topk_ids, **arguments):
        apply(self, output=output, topk_ids=topk_ids, **arguments)
        output[(topk_ids < 0).all(1)] = torch.nan
        seen.append(topk_ids.clone())

    monkeypatch.setattr(TritonExperts, "apply", spy)
    return seen
