"""What greedy speculative decoding must give, with a chain and with best-first trees.

Speculation does not change the output. So the output is generated first, and a step gains the
longest start of the remaining output that is among its drafts, and one token more.
"""

import heapq
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from .checkpoints import load
from .drafter import Drafter
from .target import Target

NEW_TOKENS = 96
Paths = set[tuple[int, ...]]  # for each node, the tokens that lead to it


def chain(logprobs: Tensor) -> Paths:
    """`logprobs` is [depth, vocabulary]."""
    best = logprobs.argmax(-1).tolist()
    return {tuple(best[: depth + 1]) for depth in range(len(best))}


def best_first(logprobs: Tensor, nodes: int) -> Paths:
    """The most probable paths, by the product over their depths (DDTree, arXiv 2604.12989)."""
    best = logprobs.topk(min(nodes, logprobs.shape[1]))
    scores, tokens = best.values.tolist(), best.indices.tolist()
    paths: Paths = set()
    frontier: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    while len(paths) <= nodes:
        cost, path = heapq.heappop(frontier)
        paths.add(path)
        if len(path) < len(tokens):
            for score, token in zip(scores[len(path)], tokens[len(path)], strict=True):
                heapq.heappush(frontier, (cost - score, (*path, token)))
    return paths - {()}


BUILDERS: dict[str, Callable[[Tensor], Paths]] = {"chain-15": chain} | {
    f"best-first-{nodes}": partial(best_first, nodes=nodes) for nodes in (15, 31, 63)
}


def tokens_each_step(
    output: list[int],  # goes on past NEW_TOKENS, as the last step may
    logprobs: Tensor,  # [NEW_TOKENS, depth, vocabulary]: the drafts after each token
    build: Callable[[Tensor], Paths],
) -> list[int]:
    """As in the DDTree authors' results, steps go on until they have gained NEW_TOKENS."""
    steps, done = [], 1  # the first token comes from the prefill
    while done <= NEW_TOKENS:
        paths, gain = build(logprobs[done - 1]), 1
        while tuple(output[done : done + gain]) in paths:
            gain += 1
        steps.append(gain)
        done += gain
    return steps


def expected_results(pair: Path, prompts: list[str]) -> dict[str, Any]:
    """The content of the pair's expected.json."""
    target, drafter = load(Target, pair / "target"), load(Drafter, pair / "dflash")
    tokenizer = Tokenizer.from_file(str(pair / "target/tokenizer.json"))
    outputs, drafts = [], []
    for prompt in prompts:
        start = len(known := tokenizer.encode(prompt).ids)
        tokens = target.generate(torch.tensor([known]), NEW_TOKENS + drafter.block)
        logits = drafter(target, tokens, target(tokens).states, start + torch.arange(NEW_TOKENS))
        outputs.append(tokens[0, start:].tolist())
        drafts.append(logits[0].log_softmax(-1))

    results: dict[str, Any] = {"greedy_token_ids": [output[:NEW_TOKENS] for output in outputs]}
    for name, build in BUILDERS.items():
        steps = [tokens_each_step(*each, build) for each in zip(outputs, drafts, strict=True)]
        mean = sum(map(sum, steps)) / sum(map(len, steps))
        results[name] = {"tokens_per_step": round(mean, 3), "tokens_each_step": steps}
    return results
