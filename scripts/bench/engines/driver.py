"""This program runs one engine, and answers the questions of an EngineProcess."""

import json
import os
import random
import sys
import time
import uuid
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from scripts.bench.engines.process import REPLY

_SHORT = 16  # tokens. The time of a run this short is subtracted, and prefill and start-up with it.
_CHUNKS = (4, 20)  # of two prefills, whose difference is timed
_PATIENCE = 16  # steps, in which a waiting request would have got through its prefill


class Driver:
    """The methods that take a batch, a context and tokens are the probes of `step`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.llm = LLM(**arguments, disable_log_stats=False)

    def wait(self) -> None:
        """Its answer shows that the engine has booted."""

    def worker(self, method: str, *arguments: Any) -> Any:
        return self.llm.collective_rpc(method, args=arguments)[0]

    def steps(self, batch: int, context: int, tokens: int) -> dict[str, float]:
        prompts = self._distinct_prompts(batch, context)
        self._generate(prompts, 1)  # fills the prefix cache for both timed runs
        short, long = self._generate(prompts, _SHORT), self._generate(prompts, _SHORT + tokens)
        seconds, steps, drafts = (more - less for less, more in zip(short, long, strict=True))
        return {
            "ms a step": 1e3 * seconds * batch / steps,
            "drafts a step": drafts / steps,
            "tokens a step": tokens * batch / steps,
        }

    def throughput(self, batch: int, context: int, tokens: int) -> dict[str, float]:
        result = self.serve(self._distinct_prompts(2 * batch, context), batch, 0, tokens)
        return {"tokens a second": result["tokens a second"]}

    def drafting(self, batch: int, context: int, tokens: int) -> dict[str, float]:
        self.worker("start_timing", batch)
        self.serve(self._distinct_prompts(batch, context), batch, 0, tokens)
        return {"ms of drafting": self.worker("take_timing")}

    def prefills(self, batch: int, context: int, tokens: int) -> dict[str, float]:
        """A prompt goes on from a cached context, `tokens` a step, while the batch decodes."""
        engine, names = self.llm.llm_engine, [uuid.uuid4().hex for _ in range(batch)]
        (cached,) = self._distinct_prompts(1, context)
        self._first_token(cached)
        params = SamplingParams(max_tokens=4 * sum(_CHUNKS), ignore_eos=True, detokenize=False)
        for name, prompt in zip(names, self._distinct_prompts(batch, _SHORT), strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        self._first_token(cached)
        short, long = (
            self._first_token(cached + random.choices(cached, k=chunks * tokens))
            for chunks in _CHUNKS
        )
        engine.abort_request(names)
        return {"ms a step": 1e3 * (long - short) / (_CHUNKS[1] - _CHUNKS[0])}

    def capacity(self, batch: int, context: int, tokens: int) -> dict[str, float]:
        """It sends the whole batch, and counts the most requests that gain a token in one step."""
        engine, names = self.llm.llm_engine, [uuid.uuid4().hex for _ in range(batch)]
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        for name, prompt in zip(names, self._distinct_prompts(batch, context), strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        most = steps_since = 0
        while steps_since < _PATIENCE and engine.has_unfinished_requests():
            count = len(engine.step())
            most, steps_since = max(most, count), 0 if count > most else steps_since + 1
        engine.abort_request(names)
        return {"requests at once": most}

    def serve(
        self, prompts: list[Any], concurrency: int, temperature: float, tokens: int
    ) -> dict[str, float]:
        """It keeps `concurrency` requests in flight. A chat ends where the model ends it.

        A prompt is token ids, a text, messages, or a dict of `messages` and a JSON `schema`.
        """
        schemas = [each["schema"] if isinstance(each, dict) else None for each in prompts]
        prompts = [each["messages"] if isinstance(each, dict) else each for each in prompts]
        ids, engine = [self._token_ids(prompt) for prompt in prompts], self.llm.llm_engine
        self.llm.reset_prefix_cache()
        sent = finished = generated = 0
        before, start = self._counters(), time.perf_counter()
        while finished < len(ids):
            while sent < min(len(ids), finished + concurrency):
                schema = schemas[sent]
                params = SamplingParams(
                    temperature=temperature,
                    seed=sent if temperature else None,
                    max_tokens=tokens,
                    ignore_eos=not isinstance(prompts[sent][0], dict),
                    detokenize=False,
                    structured_outputs=StructuredOutputsParams(json=schema) if schema else None,
                    output_kind=RequestOutputKind.FINAL_ONLY,
                )
                engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": ids[sent]}, params)
                sent += 1
            for result in engine.step():
                finished, generated = finished + 1, generated + len(result.outputs[0].token_ids)
        seconds, after = time.perf_counter() - start, self._counters()
        steps, accepted = (
            after.get(name, 0) - before.get(name, 0) for name in ("drafts", "accepted_tokens")
        )
        # Stock vLLM's accepted drafts include those past a request's end.
        accepted = min(accepted, generated - len(ids) - steps)
        return {"tokens a second": generated / seconds, "accepted": accepted, "steps": steps}

    def _first_token(self, prompt: list[int]) -> float:
        engine, name, start = self.llm.llm_engine, uuid.uuid4().hex, time.perf_counter()
        params = SamplingParams(max_tokens=1, detokenize=False)
        engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while all(each.request_id != name for each in engine.step()):
            pass
        return time.perf_counter() - start

    def _generate(self, prompts: list[list[int]], tokens: int) -> list[float]:
        """The result is the seconds, steps and verified drafts that the prompts took."""
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        # Taking in long prompts can last as long as the steps, and varies more.
        self.llm.sleep(level=0)
        self.llm.enqueue([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        before = self._totals()
        self.llm.wake_up(["scheduling"])
        self.llm.wait_for_completion(use_tqdm=False)
        return [after - start for start, after in zip(before, self._totals(), strict=True)]

    def _totals(self) -> tuple[float, int, int]:
        counts = self._counters()
        steps = counts.get("drafts", counts["generation_tokens"])
        if os.getenv("GRAFT_TREE"):  # whose steps may have no drafts
            steps = counts["generation_tokens"] - counts["accepted_tokens"]
        return time.perf_counter(), steps, counts.get("verified_tokens", 0)

    def _counters(self) -> dict[str, int]:
        return {
            each.name.removeprefix("vllm:").removeprefix("spec_decode_num_"): each.value
            for each in self.llm.get_metrics()
            if hasattr(each, "value")
        }

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.llm.get_tokenizer().encode(prompt)
        if isinstance(prompt[0], int):
            return prompt
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        return self.llm.get_tokenizer().apply_chat_template(prompt, **options)

    def _distinct_prompts(self, count: int, tokens: int) -> list[list[int]]:
        ids = min(2000, self.llm.llm_engine.model_config.get_vocab_size())
        return [[(997 * request + 31 * i) % ids for i in range(tokens)] for request in range(count)]


if __name__ == "__main__":
    driver = Driver(json.loads(sys.argv[1]))
    for method, *arguments in map(json.loads, sys.stdin):
        print(REPLY + json.dumps(getattr(driver, method)(*arguments)), flush=True)
