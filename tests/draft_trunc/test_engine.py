"""With drafts cut, the engine generates what it does with no speculation. Exact, in float32."""

import json

import pytest
import torch
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.draft_trunc import step_log
from tests.engines import assert_same_logprobs, control, engine, greedy, random_prompts

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("routes")]

PROMPTS = random_prompts(3, 20)
DEPTH = 4


@pytest.fixture(scope="module")
def plain(models):
    with engine(models.moe) as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chain")


@pytest.fixture(scope="module")
def chain(models, folder):
    settings = {"trunc": 0.3, "control": folder / "control", "trunc_log": folder / "log"}
    with engine(models.moe, models.dflash, settings=settings) as started:

        def generate(cut, prompts, params):
            control(folder / "control", cut)
            (folder / "log").unlink(missing_ok=True)
            return started.generate(prompts, params)

        yield generate


@pytest.mark.parametrize(("cut", "verified"), [("off", DEPTH), ("live 0", 0), ("live 2", 2)])
def test_output_is_unchanged_and_only_live_drafts_count(chain, plain, cut, verified):
    run = chain(cut, PROMPTS, greedy(8, logprobs=2))
    assert_same_logprobs(run, plain.generate(PROMPTS, greedy(8, logprobs=2)))
    assert (run.drafts_per_step, run.verified_per_step) == (DEPTH, verified)


def test_dead_drafts_and_their_steps_are_counted_alike(chain):
    names = ["graft:dead_drafts_total", "graft:verified_steps_total"]
    before = [*map(REGISTRY.get_sample_value, names)]
    chain("live 1", PROMPTS, greedy(6))
    dead, steps = (REGISTRY.get_sample_value(n) - b for n, b in zip(names, before, strict=True))
    assert dead == (DEPTH - 1) * steps > 0


def test_dead_rows_reach_the_experts_as_minus_one(chain, routes):
    chain("live 1", PROMPTS[:1], greedy(3))
    verifications = [(ids < 0).tolist() for ids in routes if len(ids) == 1 + DEPTH]
    assert verifications and all(
        dead == 2 * [[False] * 2] + 3 * [[True] * 2] for dead in verifications
    )


def test_the_cut_follows_survival_and_spares_every_fourth_step(chain, plain, folder):
    run = chain("tau 0.1", PROMPTS, greedy(16))
    assert run.tokens == plain.generate(PROMPTS, greedy(16)).tokens
    records = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    steps = [record for record in records if record["kind"] == "step"]
    for step in steps:
        survivors = (torch.tensor(step["confidences"]).cumprod(0) >= 0.1).sum()
        assert step["cut"] == (step["step"] % 4 != 0)
        assert step["verified"] == (survivors if step["cut"] else DEPTH)
        assert 1 <= step["sampled"] <= step["verified"] + 1
    assert len({step["verified"] for step in steps}) >= 2
    assert {record["version"] for record in records} == {1}


def test_the_log_is_bounded_and_has_the_coefficients(chain, folder, monkeypatch):
    monkeypatch.setattr(step_log, "MAX_BYTES", 1500)
    monkeypatch.setattr(step_log, "_COEFFICIENTS_EVERY", 2)
    chain("live 0", PROMPTS, greedy(12))
    assert [0 < path.stat().st_size <= 1500 for path in folder.glob("log*")] == [True, True]
    records = [json.loads(line) for line in (folder / "log.1").read_text().splitlines()]
    assert {len(r["intercepts"]) for r in records if r["kind"] == "estimator"} == {DEPTH}


def test_structured_output_with_every_draft_cut(chain, plain):
    params = greedy(8, structured_outputs=StructuredOutputsParams(regex="([ab][c-g])+"))
    assert chain("live 0", PROMPTS, params).tokens == plain.generate(PROMPTS, params).tokens


def test_a_dead_draft_is_never_sampled(chain):
    params = SamplingParams(seed=0, top_p=0.9, max_tokens=8, ignore_eos=True)
    run = chain("live 0", PROMPTS, params)
    assert run.counts["accepted_tokens"] == 0
    assert {token for tokens in run.tokens for token in tokens} <= set(range(8))
