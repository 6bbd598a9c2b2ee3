"""An engine in a process of its own, which times decode steps or traffic when asked."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_REPLY = "REPLY "
_SHORT = 16  # tokens. The time of a run this short is subtracted, and prefill and start-up with it.


class TimedEngine:
    """Imports vLLM at once, and takes the GPU only when told to boot."""

    def __init__(self, arguments: dict[str, Any], environment: dict[str, str], log: Path) -> None:
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if "GRAFT_" not in name}
        quiet = {"VLLM_LOGGING_STREAM": "ext://sys.stderr", "VLLM_NO_USAGE_STATS": "1"}
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(arguments)],
                env=inherited | quiet | {"VLLM_HOST_IP": "127.0.0.1"} | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def boot(self) -> None:
        """Returns at once, so that several engines can boot side by side."""
        print(file=self.process.stdin, flush=True)

    def serve(
        self, prompts: list[Any], concurrency: int, requests: int, temperature: float, tokens: int
    ) -> dict[str, float]:
        """Keeps that many requests in flight. Gives the tokens a second and the tokens a step."""
        return self._ask({"serve": [prompts, concurrency, requests, temperature, tokens]})

    def measure(self, batch: int, context: int, tokens: int = 200) -> dict[str, Any]:
        """The ms of a step, the drafts verified and tokens gained in it, and the tokens."""
        return self._ask([batch, context, tokens])

    def most_at_once(self, requests: int, context: int) -> int:
        """How many of that many requests the KV cache holds."""
        return self._ask({"fill": [requests, context]})

    def call_worker(self, method: str, *arguments: Any) -> Any:
        return self._ask({"call": [method, *arguments]})

    def _ask(self, question: Any) -> Any:
        assert self.process.stdout
        print(json.dumps(question), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(_REPLY):
                return json.loads(line.removeprefix(_REPLY))
        raise RuntimeError(f"The engine stopped:\n{self.log.read_text()[-6000:]}")

    def close(self) -> None:
        if self.process.returncode is None:
            self.process.communicate()


def _distinct_prompts(count: int, tokens: int) -> list[dict[str, list[int]]]:
    return [
        {"prompt_token_ids": [(997 * request + 31 * i) % 2000 for i in range(tokens)]}
        for request in range(count)
    ]


def _serve(arguments: dict[str, Any]) -> None:
    from vllm import LLM, SamplingParams

    from scripts.lib.closed_loop import closed_loop, most_at_once

    if not sys.stdin.readline():
        return
    llm = LLM(**arguments, disable_log_stats=False)

    def totals() -> tuple[float, int, int]:
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
        steps = counts.get("vllm:spec_decode_num_drafts", counts["vllm:generation_tokens"])
        if os.getenv("GRAFT_TREE"):  # whose steps may have no drafts
            steps = (
                counts["vllm:generation_tokens"] - counts["vllm:spec_decode_num_accepted_tokens"]
            )
        return time.perf_counter(), steps, counts.get("vllm:spec_decode_num_verified_tokens", 0)

    def generate(prompts: list[Any], tokens: int) -> tuple[list[float], list[list[int]]]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        # Taking in long prompts can last as long as the steps, and varies more.
        llm.sleep(level=0)
        llm.enqueue(prompts, params, use_tqdm=False)
        before = totals()
        llm.wake_up(["scheduling"])
        results = llm.wait_for_completion(use_tqdm=False)
        spent = [after - start for start, after in zip(before, totals(), strict=True)]
        return spent, [list(result.outputs[0].token_ids) for result in results]

    def measure(batch: int, context: int, count: int) -> dict[str, Any]:
        prompts = _distinct_prompts(batch, context)
        generate(prompts, 1)  # fills the prefix cache for both timed runs
        (short, _), (long, tokens) = generate(prompts, _SHORT), generate(prompts, _SHORT + count)
        seconds, steps, drafts = (more - less for less, more in zip(short, long, strict=True))
        return {
            "ms": 1e3 * seconds * batch / steps,
            "drafts": drafts / steps,
            "gained": count * batch / steps,
            "tokens": tokens,
        }

    for question in map(json.loads, sys.stdin):
        reply: Any
        if "fill" in question:
            reply = most_at_once(llm, _distinct_prompts(*question["fill"]))
        elif "serve" in question:
            reply = closed_loop(llm, *question["serve"])
        elif "call" in question:
            method, *others = question["call"]
            reply = llm.collective_rpc(method, args=tuple(others))[0]
        else:
            reply = measure(*question)
        print(_REPLY + json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
