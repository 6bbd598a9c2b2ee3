"""The count of requests that get a chain in place of a tree, which dashboards may read.

Every kind of request gets a tree, so it reads 0 for each feature that reads a request's history.
"""

from prometheus_client import Counter
from vllm import SamplingParams

_FALLBACKS = Counter(
    "graft:chain_fallbacks", "Requests that get a chain in place of a tree.", ["reason"]
)
for _feature in ("structured_output", "bad_words", "thinking_budget"):
    _FALLBACKS.labels(_feature)


def chain_reason(params: SamplingParams) -> str | None:
    """Why this request must get a chain, or None if it can have a tree, as all of vLLM's can."""
    return None


def count_fallback(params: SamplingParams) -> None:
    if reason := chain_reason(params):
        _FALLBACKS.labels(reason).inc()
