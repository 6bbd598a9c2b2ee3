"""Drives an engine with a steady number of requests in flight, or with all that it holds."""

import time
import uuid
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

_PATIENCE = 16  # steps, in which a waiting request would have got through its prefill


def _token_ids(llm: LLM, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return llm.get_tokenizer().encode(prompt)
    if isinstance(prompt[0], int):
        return prompt
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
    return llm.get_tokenizer().apply_chat_template(prompt, **options)


def _drafting(llm: LLM) -> list[int]:
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    return [counts.get(f"vllm:spec_decode_num_{name}", 0) for name in ("drafts", "accepted_tokens")]


def closed_loop(
    llm: LLM, prompts: list[Any], concurrency: int, requests: int, temperature: float, tokens: int
) -> dict[str, float]:
    """A chat ends where the model ends it, since what would follow is no answer.

    A prompt may also be a dict of its `messages`, and the JSON `schema` that binds the answer.
    """
    schemas = [each["schema"] if isinstance(each, dict) else None for each in prompts]
    prompts = [each["messages"] if isinstance(each, dict) else each for each in prompts]
    ids, engine = [_token_ids(llm, prompt) for prompt in prompts], llm.llm_engine
    llm.reset_prefix_cache()
    sent = finished = generated = 0
    before, start = _drafting(llm), time.perf_counter()
    while finished < requests:
        while sent < min(requests, finished + concurrency):
            schema = schemas[sent % len(ids)]
            params = SamplingParams(
                temperature=temperature,
                seed=sent if temperature else None,
                max_tokens=tokens,
                ignore_eos=not isinstance(prompts[sent % len(ids)][0], dict),
                detokenize=False,
                structured_outputs=StructuredOutputsParams(json=schema) if schema else None,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": ids[sent % len(ids)]}, params)
            sent += 1
        for result in engine.step():
            finished, generated = finished + 1, generated + len(result.outputs[0].token_ids)
    seconds = time.perf_counter() - start
    steps, accepted = (new - old for old, new in zip(before, _drafting(llm), strict=True))
    # Stock vLLM's accepted drafts include those past a request's end.
    accepted = min(accepted, generated - requests - steps)
    return {
        "tokens a second": generated / seconds,
        "tokens a step": 1 + accepted / max(steps, 1),
        "steps": steps,
    }


def most_at_once(llm: LLM, prompts: list[Any]) -> int:
    """Sends them all, and gives the most requests that gained a token in one step."""
    engine, names = llm.llm_engine, [uuid.uuid4().hex for _ in prompts]
    params = SamplingParams(max_tokens=1000, ignore_eos=True, detokenize=False)
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, prompt, params)
    most = steps_since = 0
    while steps_since < _PATIENCE:
        count = len(engine.step())
        most, steps_since = max(most, count), 0 if count > most else steps_since + 1
    engine.abort_request(names)
    return most
