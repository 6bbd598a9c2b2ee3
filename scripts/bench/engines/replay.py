"""This vLLM worker extension makes a MoE with random weights behave like a trained pair.

The target is set up to count: after token t it says t + 1. So the drafts can be replaced with ones
that are right for as long as the drafts in a --trunc-log were, and that carry the same features.
The real drafter still runs, and its cost counts.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graft.engine.state import RunnerState
from graft.experimental.tree.adapters.runner import TreeRunner
from scripts.bench.engines.drafts import change_drafts

# Weight of a part that all embeddings share, which makes some experts popular. At 0.55, sixteen
# tokens touch four fifths of the experts that even routing would, as in a trained MoE.
_SHARED = 0.55
_GOLDEN_RATIO = 0.6180339887


def _records(path: Path, kind: str) -> list[dict[str, Any]]:
    records = map(json.loads, filter(str.strip, path.read_text("utf-8-sig").splitlines()))
    return [each for each in records if each["kind"] == kind]


def read_log(path: Path) -> tuple[Tensor, Tensor]:
    """It gives accepted drafts [steps] and features [steps, depth]. Any slice is a fair mix."""
    steps = [each for each in _records(path, "step") if not each["cut"]]
    if not steps:
        raise ValueError(f"{path} has no uncut step. Record it with --trunc 0.")
    steps.sort(key=lambda step: step["sampled"])
    order = (torch.arange(len(steps)) * _GOLDEN_RATIO).frac().argsort().argsort()
    accepted = torch.tensor([step["sampled"] - 1 for step in steps])
    return accepted[order], torch.tensor([step["features"] for step in steps])[order]


def read_survival(path: Path) -> Tensor:
    """The result is [steps, depth], in the order of `read_log`, by the log's last estimator."""
    fits = _records(path, "estimator")
    if not fits:
        raise ValueError(f"{path} is too short to hold the estimator. Record over 100 steps.")
    logits = torch.tensor(fits[-1]["intercepts"]) + fits[-1]["slope"] * read_log(path)[1]
    return logits.sigmoid().cumprod(1)


class Replay:
    model_runner: Any

    @torch.inference_mode()
    def replay(self, log: str) -> None:
        torch.manual_seed(0)
        model = self.model_runner.model
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.fill_(1)
            elif name.endswith("mlp.gate.weight"):
                weight.normal_(0, 0.02)
        embedding = model.model.embed_tokens.weight.normal_()
        model.lm_head.weight.copy_(0.01 * embedding.roll(1, 0))
        embedding += _SHARED * torch.randn_like(embedding[0])
        change_drafts(self.model_runner, ReplayedDrafts(self.model_runner, Path(log)))


class ReplayedDrafts:
    def __init__(self, runner: Any, log: Path) -> None:
        self.runner, (accepted, features) = runner, read_log(log)
        depth, self.num_steps, self.position = features.shape[1], len(accepted), 0
        ahead = torch.arange(1, depth + 1)
        offsets = ahead + (ahead > accepted[:, None]) * (runner.vocab_size // 2)
        # Twice over, so that a batch's steps are one slice.
        self.offsets, self.features = (
            each.repeat(2, 1).to(runner.device) for each in (offsets, features)
        )
        state = RunnerState.find(runner)
        self.trees: TreeRunner | None = state.kept.get(TreeRunner) if state else None
        if self.trees:  # they become the log's chains
            self.survival = read_survival(log).repeat(2, 1).to(runner.device)
            self.parents = torch.arange(depth, dtype=torch.int32, device=runner.device)

    def __call__(self, batch: Any, drafts: Tensor) -> Tensor:
        steps, idx_mapping = slice(self.position, self.position + batch.num_reqs), batch.idx_mapping
        self.position, speculator = steps.stop % self.num_steps, self.runner.speculator
        if self.trees:
            self.trees.step.trees.parents[idx_mapping, 1:] = self.parents
            self.trees.step.survival[idx_mapping] = self.survival[steps]
        if (estimator := speculator.acceptance_estimator) is not None:
            chances = speculator.draft_token_confidence_probs[: batch.num_reqs]
            logits = torch.addcmul(estimator.intercepts, estimator.slope, self.features[steps])
            estimator.predictions[idx_mapping] = torch.sigmoid(logits, out=chances)
            estimator.features[idx_mapping] = self.features[steps]
        last = self.runner.req_states.last_sampled_tokens[idx_mapping]
        return (last + self.offsets[steps]) % self.runner.vocab_size
