"""Compares an engine that has trees with one that has no speculation. Exact, in float32."""

import torch
from transformers import AutoModelForCausalLM

from tests.engines import assert_same_logprobs, engine, greedy, random_prompts

PROMPTS = random_prompts(3, 21)
BEST_FIRST = {"tree": "best-first", "nodes": 20}


def run_unchanged(
    model,
    drafter,
    settings,
    tokens=12,
    prompts=PROMPTS,
    both=None,
    params=None,
    **arguments,
):
    """`both` holds arguments for both engines."""

    def generate(*setup, **options):
        with engine(model, *setup, **options, **both or {}) as started:
            return started.generate(prompts, params or greedy(tokens, logprobs=2))

    expected, run = generate(), generate(drafter, settings=settings, **arguments)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0
    return run


def assert_greedy_in_transformers(
    model, run, prompts=PROMPTS, kind=AutoModelForCausalLM, **options
):
    reference = kind.from_pretrained(model, **options)
    for prompt, tokens in zip(prompts, run.tokens, strict=True):
        logits = reference(
            torch.tensor([prompt["prompt_token_ids"] + tokens]), use_cache=False
        ).logits
        assert logits[0, -len(tokens) - 1 : -1].argmax(1).tolist() == tokens
