import pytest
import torch
from transformers import AutoModelForCausalLM

from graft import emulator
from tests.engines import engine, greedy, random_prompts


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["dense", "moe", "windowed"])
def test_logprobs_equal_those_of_transformers(models, name):
    (prompt,) = prompts = random_prompts(12)
    with engine(getattr(models, name)) as emulated:
        (output,) = emulated.generate(prompts, greedy(6, logprobs=0)).outputs

    model = AutoModelForCausalLM.from_pretrained(getattr(models, name), attn_implementation="eager")
    logits = model(torch.tensor([[*prompt["prompt_token_ids"], *output.token_ids]])).logits
    best = logits[0, 11:-1].log_softmax(-1).max(-1)
    assert list(output.token_ids) == best.indices.tolist()
    assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)


@pytest.mark.emulated
def test_bfloat16_is_refused(models):
    with pytest.raises(ValueError, match="float32 only"), engine(models.dense, dtype="bfloat16"):
        pass


def test_it_is_off_unless_asked_for_by_name(monkeypatch):
    monkeypatch.delenv("GRAFT_EMULATE", raising=False)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert emulator.platform_plugin() is None


@pytest.mark.gpu
def test_it_is_off_on_a_gpu():
    from vllm.platforms import current_platform

    assert current_platform.is_cuda() and not emulator.needed()
