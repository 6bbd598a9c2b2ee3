"""Judges bfloat16 runs by the same model in Transformers, in float32.

Where rounding decides which tokens an indexer selects, or which experts run, no fixed tolerance
holds. The measure is then the error that vLLM itself makes with no speculation.
"""

import statistics

import torch
from transformers import AutoModelForCausalLM

from tests.near_ties import gap, noise_for

BEST = 10  # tokens of each step, whose logprobs count


class Precise:
    def __init__(self, model, device):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)

    @torch.inference_mode()
    def logprobs(self, prompt, tokens):
        """[steps, vocabulary], along the run's own tokens."""
        ids = torch.tensor([prompt["prompt_token_ids"] + tokens], device=self.model.device)
        logits = self.model(ids, use_cache=False).logits[0, -len(tokens) - 1 : -1]
        return logits.double().log_softmax(1).cpu()

    def errors(self, prompt, output):
        """For each step: the most by which it misjudged the lead of one token over another."""
        exact, found = self.logprobs(prompt, list(output.token_ids)).tolist(), []
        for step, own in zip(exact, output.logprobs, strict=True):
            best = sorted(own, key=lambda token: -own[token].logprob)[:BEST]
            errors = [own[token].logprob - step[token] for token in best]
            found.append(max(errors) - min(errors))
        return found

    def gaps(self, prompt, output, params):
        """For each token: how far the exact logits must move for it to be chosen."""
        exact = self.logprobs(prompt, list(output.token_ids))
        noise = noise_for(prompt, params, *exact.shape, self.model.device)
        return [*map(gap, output.token_ids, exact, noise, [params] * len(exact))]


def assert_as_exact_as_stock(precise, cases):
    """A case is a prompt, its parameters, the output with trees, and stock's with logprobs."""
    gaps, stock, own, stock_alike = [], [], [], []
    for prompt, params, output, reference in cases:
        gaps += precise.gaps(prompt, output, params)
        stock += (errors := precise.errors(prompt, reference))
        if output.logprobs:
            own += precise.errors(prompt, output)
            stock_alike += errors
    means = statistics.mean(own), statistics.mean(stock_alike)
    print(f"FIGURE mean errors {means}, stock's worst {max(stock)}, gaps {sorted(gaps)[-3:]}")
    assert max(gaps) <= max(stock)
    assert means[0] <= 1.25 * means[1]
