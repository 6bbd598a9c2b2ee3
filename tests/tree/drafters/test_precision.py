"""A large DFlash drafter is rounded to fp8 where that pays."""

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.platforms import current_platform

from graft.experimental.tree.adapters.drafters import precision
from graft.launch.drafter import speculative_config
from tests.engines import NEAR_TIE, engine, first_difference_gaps, greedy, load_pair, with_settings


@pytest.fixture
def config_of(models, monkeypatch):
    def make(drafter="dflash", least=1, capability=90, settings=None, **arguments):
        monkeypatch.setattr(precision, "_LEAST_HIDDEN_SIZE", least)
        monkeypatch.setattr(current_platform, "is_device_capability", lambda c: c == capability)
        # The emulator would refuse bfloat16.
        monkeypatch.setattr(current_platform, "check_and_update_config", lambda config: None)
        chain = speculative_config(models.dense, getattr(models, drafter), 4)
        arguments = {"dtype": "bfloat16", "speculative_config": chain} | arguments
        with with_settings(tree="best-first", **settings or {}):
            return EngineArgs(models.dense, **arguments).create_engine_config()

    return make


def precisions(config):
    spec = config.speculative_config
    return spec.draft_model_config.quantization, spec.draft_lm_head_quantization


@pytest.mark.emulated
def test_the_drafter_and_its_head_get_fp8_and_a_compiled_model_of_their_own(config_of):
    rounded, kept = config_of(), config_of(settings={"quantize_drafter": "off"})
    assert precisions(rounded) == ("fp8_per_channel", "fp8") and precisions(kept) == (None, None)
    assert rounded.model_config.quantization is None
    assert rounded.compile_factors() != kept.compile_factors()


@pytest.mark.emulated
@pytest.mark.parametrize(
    "change",
    [
        {"least": 2048},
        {"capability": 80},
        {"drafter": "standalone"},
        {"dtype": "float32"},
        {"enable_lora": True},
        {"load_format": "sharded_state"},
    ],
    ids=str,
)
def test_it_keeps_its_precision_elsewhere(config_of, change):
    assert precisions(config_of(**change)) == (None, None)


@pytest.mark.gpu
def test_fp8_changes_answers_only_at_near_ties_and_loses_little_acceptance(pairs, monkeypatch):
    if not current_platform.is_device_capability(90):
        pytest.skip("fp8 is for Hopper")
    monkeypatch.setattr(precision, "_LEAST_HIDDEN_SIZE", 1)
    target, drafter, prompts, _ = load_pair(pairs, "dense")
    many = prompts * 40
    seeded = [
        SamplingParams(seed=seed, max_tokens=96, ignore_eos=True) for seed in range(len(many))
    ]
    runs = {}
    for choice in ("auto", "off"):
        settings = {"tree": "best-first", "nodes": 15, "quantize_drafter": choice}
        with engine(target, drafter, settings=settings, max_num_seqs=16) as tree:
            dtypes = tree.llm.collective_rpc("drafter_weights")[0]
            assert dtypes == ["torch.float8_e4m3fn" if choice == "auto" else "torch.bfloat16"]
            assert tree.llm.collective_rpc("has_fused_context") == [True]
            runs[choice] = (
                tree.generate(prompts, greedy(96, logprobs=10)),
                tree.generate(many, seeded),
            )
    (rounded, sampled), (kept, reference) = runs.values()
    print(f"FIGURE fp8 {sampled.tokens_per_step:.3f}, bfloat16 {reference.tokens_per_step:.3f}")
    assert all(gap <= NEAR_TIE for gap in first_difference_gaps(rounded, kept))
    assert sampled.tokens_per_step >= 0.98 * reference.tokens_per_step
