import itertools

import numpy as np
import pytest
import torch
import triton.language as tl
from transformers import AutoModelForCausalLM

from graft import emulator
from graft.emulator.arithmetic import OPERATORS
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
@pytest.mark.parametrize("name", OPERATORS)
def test_short_cuts_equal_the_interpreters_own_arithmetic(device, name):
    def operands():
        for shape in ([4, 1], [1, 8]):
            values = tl.zeros(shape, tl.int64)
            values.handle.data[:] = generator.integers(-3, 3, shape) * (2**29 + 2**40)
            kinds = (tl.int64, tl.int32, tl.uint32, tl.float32, tl.int1, tl.pointer_type(tl.int32))
            yield from map(values.to, kinds)

    generator, operator, compared = np.random.default_rng(0), getattr(tl.tensor, name), 0
    for _ in range(2):  # the first round makes the models
        for left, right in itertools.product(operands(), [*operands(), -7, 2**31 - 1, 2**33, 0.5]):
            try:
                expected = operator.__wrapped__(left, right)
            except Exception:  # such as the product of two pointers
                continue
            result, compared = operator(left, right), compared + 1
            assert result.type == expected.type
            np.testing.assert_array_equal(result.handle.data, expected.handle.data, strict=True)
    assert compared > 100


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
