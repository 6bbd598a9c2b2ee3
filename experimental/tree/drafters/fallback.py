"""Decides which requests get a chain, and counts them."""

from prometheus_client import Counter
from vllm import SamplingParams

_FALLBACKS = Counter(
    "graft:chain_fallbacks", "Requests that get a chain in place of a tree.", ["reason"]
)


def chain_reason(params: SamplingParams) -> str | None:
    """Why this request must get a chain, or None if it can have a tree.

    vLLM computes these features as if all earlier drafts preceded a token, which holds only for a
    chain.
    """
    if params.structured_outputs is not None:
        return "structured_output"
    if params.bad_words_token_ids:
        return "bad_words"
    if params.thinking_token_budget is not None:
        return "thinking_budget"
    return None


def count_fallback(params: SamplingParams) -> None:
    if reason := chain_reason(params):
        _FALLBACKS.labels(reason).inc()
