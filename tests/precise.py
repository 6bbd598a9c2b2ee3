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

    def errors(self, run, prompts):
        """For each step: the most by which the run misjudged the lead of one token over another."""
        found = []
        for prompt, output in zip(prompts, run.outputs, strict=True):
            exact = self.logprobs(prompt, list(output.token_ids))
            for step, own in zip(exact.tolist(), output.logprobs, strict=True):
                best = sorted(own, key=lambda token: -own[token].logprob)[:BEST]
                errors = [own[token].logprob - step[token] for token in best]
                found.append(max(errors) - min(errors))
        return found

    def gaps(self, run, prompts, params):
        """For each token: how far the exact logits must move for it to be chosen."""
        found = []
        for prompt, tokens, each in zip(prompts, run.tokens, params, strict=True):
            exact = self.logprobs(prompt, tokens)
            noise = noise_for(prompt, each, *exact.shape, self.model.device)
            found += map(gap, tokens, exact, noise, [each] * len(tokens))
        return found


def assert_as_exact_as_stock(precise, runs, references, prompts, params):
    """Each argument after the first has the greedy part, with logprobs, and the seeded part."""
    own, stock = (precise.errors(each[0], prompts[0]) for each in (runs, references))
    worst = max(stock + precise.errors(references[1], prompts[1]))
    gaps = [each for part in map(precise.gaps, runs, prompts, params) for each in part]
    means = statistics.mean(own), statistics.mean(stock)
    print(f"FIGURE mean errors {means}, stock's worst {worst}, largest gaps {sorted(gaps)[-3:]}")
    assert max(gaps) <= worst
    assert means[0] <= 1.25 * means[1]
