"""vLLM's acceptance estimator is changed to learn only from steps in which nothing was cut.

A cut step verifies only the drafts that the estimator already favoured, which would bias it.
"""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.acceptance_estimator import OnlineAcceptanceEstimator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from graft.engine.state import SpeculatorState

# Each refit is a Newton step. Where predictions are near 0 or 1 it overshoots without limit, and a
# position that was written off would swing between the extremes for good.
_MAX_INTERCEPT, _MAX_INTERCEPT_STEP = 6.0, 2.0
_MAX_SLOPE, _MAX_SLOPE_STEP = 4.0, 0.5


class Estimator(OnlineAcceptanceEstimator):
    REFIT_INTERVAL = 50  # uncut steps
    is_learning = True  # False in a cut step

    def step(self, idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor) -> None:
        if self.is_learning:
            super().step(idx_mapping, num_sampled, num_rejected)

    def warmup(self) -> None:
        """Warm-up skips the learning kernel if all its steps are cut, so it compiles here."""
        nothing = torch.zeros(1, dtype=torch.int32, device=self.device)
        super().step(nothing.long(), nothing, nothing)
        super().warmup()

    def _refit(self) -> None:
        slope, intercepts = self.slope.clone(), self.intercepts.clone()
        super()._refit()
        self.slope.clamp_(slope - _MAX_SLOPE_STEP, slope + _MAX_SLOPE_STEP).clamp_(max=_MAX_SLOPE)
        self.intercepts.clamp_(intercepts - _MAX_INTERCEPT_STEP, intercepts + _MAX_INTERCEPT_STEP)
        self.intercepts.clamp_(-_MAX_INTERCEPT, _MAX_INTERCEPT)


def estimator_for(speculator: DraftModelSpeculator) -> Estimator:
    SpeculatorState.of(speculator).drafted = _predict_from_dflash2
    return Estimator(speculator.max_num_reqs, speculator.num_speculative_steps, speculator.device)


def _predict_from_dflash2(speculator: DraftModelSpeculator, requests: int) -> None:
    scores = speculator.candidate_sampler.scores[:requests].flatten(0, 1)
    idx_mapping, steps = speculator.sample_idx_mapping, speculator.sample_col
    speculator._maybe_predict_acceptance(scores, idx_mapping[: len(scores)], steps[: len(scores)])
