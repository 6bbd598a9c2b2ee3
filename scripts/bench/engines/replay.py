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
        self._replace_drafts(Path(log))

    def _replace_drafts(self, log: Path) -> None:
        runner, (accepted, features) = self.model_runner, read_log(log)
        speculator, propose = runner.speculator, runner.speculator.propose
        estimator, depth = speculator.acceptance_estimator, speculator.num_speculative_steps
        ahead = torch.arange(1, depth + 1)
        offsets = ahead + (ahead > accepted[:, None]) * (runner.vocab_size // 2)
        # Twice over, so that a batch's steps are one slice.
        offsets, features = (each.repeat(2, 1).to(runner.device) for each in (offsets, features))
        if tuned := getattr(speculator, "tuned", None):  # its trees become the log's chains
            survival = read_survival(log).repeat(2, 1).to(runner.device)
            parents = torch.arange(depth, dtype=torch.int32, device=runner.device)
        position = 0

        def replayed(batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal position
            propose(batch, *args, **kwargs)
            steps, slots = slice(position, position + batch.num_reqs), batch.idx_mapping
            position = steps.stop % len(accepted)
            if tuned:
                tuned.trees.parents[slots, 1:] = parents
                tuned.scratch.survival[slots, 1:] = survival[steps]
            if estimator is not None:
                chances = speculator.draft_token_confidence_probs[: batch.num_reqs]
                logits = torch.addcmul(estimator.intercepts, estimator.slope, features[steps])
                estimator.predictions[slots] = torch.sigmoid(logits, out=chances)
                estimator.features[slots] = features[steps]
            return (
                runner.req_states.last_sampled_tokens[slots] + offsets[steps]
            ) % runner.vocab_size

        speculator.propose = replayed
