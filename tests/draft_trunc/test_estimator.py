import pytest
import torch

from graft.experimental.draft_trunc.estimator import Estimator
from tests.engines import engine, greedy, random_prompts

REQUESTS, TAU = 64, 0.3


def serve(estimator, acceptance, refits):
    """Uncut steps of two drafts, which the target accepts with these chances.

    Returns the predicted survival of the second draft after each refit.
    """
    idx_mapping, survivals = torch.arange(REQUESTS, device=estimator.device), []
    estimator.valid.fill_(True)  # as for finite logits
    for _ in range(refits * estimator.REFIT_INTERVAL):
        estimator.features.normal_(1, 1)
        chances = (estimator.slope * estimator.features + estimator.intercepts).sigmoid()
        estimator.predictions.copy_(chances)
        accepted = (torch.rand_like(chances) < chances.new_tensor(acceptance)).cumprod(1).sum(1)
        estimator.step(idx_mapping, (accepted + 1).int(), (2 - accepted).int())
        survivals.append(chances.prod(1).mean().item())
    return survivals[:: estimator.REFIT_INTERVAL]


def test_a_position_that_was_written_off_recovers_when_the_workload_changes(device, monkeypatch):
    monkeypatch.setattr(Estimator, "REFIT_INTERVAL", 4)
    torch.manual_seed(0)
    estimator = Estimator(REQUESTS, 2, device)
    assert serve(estimator, [0.9, 0.0], refits=25)[-1] < 0.01
    recovered = serve(estimator, [0.9, 0.8], refits=15)[7:]
    assert recovered == pytest.approx([0.72] * 8, abs=0.1)


@pytest.mark.emulated
@pytest.mark.parametrize("tree", [{}, {"tree": "star"}])
def test_in_the_engine_it_learns_from_the_uncut_steps_alone(models, monkeypatch, tree):
    monkeypatch.setattr(Estimator, "REFIT_INTERVAL", 10**6)
    with engine(models.moe, models.dflash, settings={"trunc": 1} | tree) as cut:
        run = cut.generate(random_prompts(3), greedy(14))
        (graded,) = cut.llm.collective_rpc(
            lambda worker: worker.model_runner.speculator.acceptance_estimator.counts.tolist()
        )
    uncut = [not any(dead) for dead in run.counts["dead_rows"]]
    assert uncut == [step % 4 == 0 for step in range(1, len(uncut) + 1)]
    assert graded[0] == sum(uncut) >= 2
