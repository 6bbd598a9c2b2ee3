"""`Writer` steps the engine itself, so it must be the only source of requests.

Uses vllm.tokenizers.protocol.TokenizerLike
Uses vllm.v1.engine.EngineCoreOutput
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy.special import log_softmax
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from graft.engine.privacy import mark_private
from graft.errors import GraftError

from ...successors.counting import Writing
from ...successors.table import WIDTH

Prompt = str | list[dict[str, Any]]  # a text to continue, or a chat's messages
_ANSWER_TOKENS, _TEMPERATURE = 256, 0.8


def vocabulary_of(model: ModelConfig) -> str:
    """Models with the same tokenizer get the same result."""
    tokens = sorted(cached_tokenizer_from_config(model).get_vocab().items())
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


class Writer:
    def __init__(self, core: EngineCore) -> None:
        self.core, self.model = core, core.vllm_config.model_config
        self.tokenizer = cached_tokenizer_from_config(self.model)
        self.generation_config = self.model.try_get_generation_config()
        # By request: its prompt, and each step's tokens, likeliest tokens and log-probabilities.
        self.texts: dict[str, tuple[list[int], list[tuple[Any, ...]]]] = {}
        self.running: set[str] = set()

    def write(self, prompts: Iterable[Prompt]) -> Iterator[int]:
        """Each step yields its number of tokens. Only the caller ends the writing."""
        core, requests = self.core, map(self._request, prompts, itertools.count())
        while True:
            room = core.vllm_config.scheduler_config.max_num_seqs - len(self.running)
            for request in itertools.islice(requests, room):
                self.texts[request.request_id] = (list(request.prompt_token_ids), [])
                self.running.add(request.request_id)
                core.add_request(request)
            yield self._step()

    def finish(self) -> None:
        """The engine is left idle, with an empty prefix cache."""
        core = self.core
        core.abort_requests(sorted(self.running))
        while core.scheduler.has_requests() or core.batch_queue:
            self._step()
        core.reset_prefix_cache()
        core.scheduler.make_stats()  # takes what was counted, so that /metrics never has it

    def writings(self) -> list[Writing]:
        return [
            Writing([*prompt, *new], tokens, logprobs)
            for prompt, steps in self.texts.values()
            if steps
            for new, tokens, logprobs in [map(np.concatenate, zip(*steps, strict=True))]
        ]

    def _step(self) -> int:
        by_client, has_run = self.core.step_fn()
        self.core.post_step(has_run)
        written = 0
        for batch in (by_client or {}).values():
            for index, output in enumerate(batch.outputs):
                if output.finished:
                    self.running.discard(output.request_id)
                if output.new_token_ids:
                    self._keep(output, batch.packed_logprobs.slice_request(index))
                    written += len(output.new_token_ids)
        return written

    def _keep(self, output: Any, rows: Any) -> None:
        _, steps = self.texts[output.request_id]
        best = rows.logprobs[:, 1:]  # the sampled token comes first
        best = log_softmax(best, 1) if "logits" in self.model.logprobs_mode else best
        steps.append((output.new_token_ids, rows.logprob_token_ids[:, 1:].astype(np.int32), best))

    def _request(self, prompt: Prompt, number: int) -> Request:
        longest = self.model.max_model_len
        answer, width = min(_ANSWER_TOKENS, longest // 2), min(WIDTH, self.model.get_vocab_size())
        params = SamplingParams(
            temperature=_TEMPERATURE, seed=number, max_tokens=answer, logprobs=width
        )
        params.update_from_generation_config(self.generation_config, self.tokenizer.eos_token_id)
        mark_private(params)
        tokens, hasher = self._encode(prompt)[answer - longest :], self.core.request_block_hasher
        return Request(f"graft-{number}", tokens, params, None, block_hasher=hasher)

    @functools.cached_property
    def takes_chats(self) -> bool:
        """A model may have no chat template, or one that wants more than a user's text."""
        try:
            self._encode_chat([{"role": "user", "content": "Hello."}])
        except Exception:  # a template can raise anything
            return False
        return True

    def _encode_chat(self, messages: list[dict[str, Any]]) -> Any:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=True, add_generation_prompt=True, return_dict=False
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str) and not self.takes_chats:
            prompt = "\n\n".join(str(each["content"]) for each in prompt) + "\n\n"
        tokens = (
            self.tokenizer.encode(prompt) if isinstance(prompt, str) else self._encode_chat(prompt)
        )
        if not tokens:
            raise GraftError("A prompt is empty.")
        return list(tokens)
