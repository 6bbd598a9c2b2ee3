"""Judges whether rounding explains how two runs of seeded requests differ.

A seeded request takes the best of logit / temperature + noise, among the tokens that top-p keeps.
The noise depends only on the seed, the position and the token, so the choice can be replayed from
a reference's logprobs. A token's gap is how far, in nats, the logits must move for it to be chosen.
"""

import math

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.tree.candidates.shortlist import noise_of
from graft.experimental.tree.noise import Noise

# For the reference's requests. Its engine needs `max_logprobs=-1`.
ALL_LOGPROBS = {"logprobs": -1, "detokenize": False}


def seeded_gaps(run, reference, prompts, params, device):
    """For each output that differs from the reference's: the gap of its first other token."""
    gaps = []
    for tokens, output, prompt, each in zip(
        run.tokens, reference.outputs, prompts, params, strict=True
    ):
        same = [token == own for token, own in zip(tokens, output.token_ids, strict=True)]
        if not all(same):
            step = same.index(False)
            logprobs, noise = replay(output, prompt, each, device)
            gaps.append(gap(tokens[step], logprobs[step], noise[step], each))
    return gaps


def replay(output, prompt, params, device):
    """The logprobs and the temperature times the noise, each [steps, vocabulary], on the CPU."""
    assert params.seed is not None and params.top_k <= 0 and params.min_p == 0
    rows = [[step[token].logprob for token in range(len(step))] for step in output.logprobs]
    logprobs = torch.tensor(rows, dtype=torch.float64)
    assert (logprobs.logsumexp(1).abs() < 1e-3).all(), "the reference needs ALL_LOGPROBS"
    if allowed := params.allowed_token_ids:
        logprobs[:, ~torch.isin(torch.arange(logprobs.shape[1]), torch.tensor(allowed))] = -1e4

    return logprobs, noise_for(prompt, params, *logprobs.shape, device)


def noise_for(prompt, params, steps, vocabulary, device):
    """The temperature times the noise: [steps, vocabulary], on the CPU."""
    # A token's noise is drawn at the position of the token before it.
    positions = len(prompt["prompt_token_ids"]) - 1 + torch.arange(steps, device=device)
    tokens = torch.arange(vocabulary, device=device).repeat(steps, 1)
    temperatures = torch.tensor([params.temperature], dtype=torch.float32, device=device)
    seeds = torch.tensor([params.seed or 0], device=device)
    draws = Noise(gumbel_noised_argmax, temperatures, seeds, use_fp64=False)
    return noise_of(tokens, torch.zeros_like(positions), positions, draws).cpu()


def gap(token, logprobs, noise, params):
    """The token must be inside the cut, and each better one must fall behind it or be cut."""
    kept, to_edge = _top_p_cut(logprobs, params)
    scores = logprobs + noise
    to_win = torch.minimum(scores - scores[token], to_edge)[kept].max()
    return max(0.0, float(to_win), 0.0 if kept[token] else float(to_edge[token]))


def _top_p_cut(logprobs, params):
    """Which tokens top-p keeps, and how far each is from the other side of the cut."""
    if params.top_p == 1:
        return torch.ones_like(logprobs, dtype=torch.bool), torch.full_like(logprobs, math.inf)
    ranked, order = logprobs.sort(descending=True)
    probabilities = (ranked / params.temperature).softmax(0)
    above = probabilities.cumsum(0) - probabilities
    kept = above < params.top_p

    # A token changes sides when the probability of the tokens above it crosses top_p...
    odds = above.clamp(max=1).logit() - math.log(params.top_p / (1 - params.top_p))
    to_edge = params.temperature * odds.abs()
    # ...or when it trades places with the nearest token on the other side.
    if not kept.all():
        nearest = torch.where(kept, ranked[~kept][0], ranked[kept][-1])
        to_edge = torch.minimum(to_edge, (ranked - nearest).abs())
    return kept[order.argsort()], to_edge[order.argsort()]
