"""Prepare a sample of the user's requests for sending, and record what was changed in them."""

import argparse
import itertools
import re
from collections import Counter
from typing import Any

from tqdm import tqdm

from graft.client.prompts import sample
from graft.client.prompts.reader import Broken, Reader
from graft.client.prompts.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Request
from graft.errors import GraftError

BARE_TOKENS, BARE_TEMPERATURE = 128, 0.0
_MAX_COMPARED, _MAX_SAMPLED = 64, 100_000
# A record with none of these is a bare prompt, perhaps with a data set's own fields beside it.
_BODY_FIELDS = frozenset(
    """
    model stream max_tokens max_completion_tokens max_output_tokens min_tokens ignore_eos stop n
    temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty logit_bias
    tools tool_choice response_format structured_outputs chat_template_kwargs reasoning_effort
    seed logprobs top_logprobs stop_token_ids bad_words use_beam_search cache_salt instructions
    stop_sequences thinking output_config
    """.split()  # noqa: SIM905
)
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# These fields tie a request to its first exchange, or leave something on the server.
_DROPPED = ("background", "request_id", "kv_transfer_params", "ec_transfer_params")
_ENDPOINTS = {
    CHAT: "chat",
    COMPLETIONS: "completions",
    RESPONSES: "Responses",
    MESSAGES: "Messages",
}


class Replay:
    def __init__(self, args: argparse.Namespace, wanted: int) -> None:
        self.args, self.wanted, self.changes = args, wanted, Counter[str]()
        self.size = min(max(wanted, _MAX_COMPARED), _MAX_SAMPLED)
        self.reader = Reader(args.format, args.column, args.skip_broken)
        found = itertools.chain.from_iterable(map(self.reader.requests, args.prompts))
        try:
            with tqdm(found, "reading", leave=False, delay=2, disable=None) as counted:
                drawn, self.total = sample.draw(counted, self.size, args.seed)
        except Broken as error:
            raise GraftError(f"{error} --skip-broken leaves such records out.") from None
        self.requests = [self._prepared(request) for request in drawn]

    def take(self, start: int, count: int, model: str) -> list[Request]:
        """Return requests with seeds, so that both sides sample alike. A short sample repeats."""
        some = {n: self.requests[n % len(self.requests)] for n in range(start, start + count)}
        return [
            each.changed(model=each.body.get("model") or model, seed=_seed(each, number))
            for number, each in some.items()
        ]

    def to_compare(self, model: str) -> list[Request]:
        some = self.take(0, min(_MAX_COMPARED, len(self.requests)), model)
        return sorted(some, key=lambda request: request.number)

    def about(self) -> dict[str, Any]:
        """Return the `replay` field of ab.json."""
        return {
            "read": self.total,
            "sampled": len(self.requests),
            "endpoints": dict(Counter(request.path for request in self.requests)),
            "left_out": dict(self.reader.left_out),
            "changes": dict(self.changes),
            "notes": self.notes(),
        }

    def notes(self) -> list[str]:
        kinds = Counter(_ENDPOINTS[request.path] for request in self.requests)
        drawn = f"{len(self.requests):,} of {self.total:,}, drawn with seed {self.args.seed}"
        notes = [f"Requests: {drawn} ({_counted(kinds)}).", *self.reader.notes]
        models = Counter(str(m)[:80] for each in self.requests if (m := each.body.get("model")))
        if models and not self.args.model:
            notes.append(f"Models that they name: {_counted(models)}.")
        if self.reader.left_out:
            notes.append(f"Left out: {_counted(self.reader.left_out)}.")
        if len(self.requests) < min(self.size, self.total):
            notes.append(f"The sample is cut to its limit of {sample.MAX_BYTES >> 20} MiB.")
        if self.args.keep_cache and len(self.requests) < self.wanted:
            notes.append("Requests will repeat, so the prefix cache will hold whole prompts.")
        notes += [f"In {count:,} of them, {change}." for change, count in self.changes.items()]
        return notes

    def _prepared(self, request: Request) -> Request:
        args, body = self.args, request.body
        is_bare = not body.keys() & _BODY_FIELDS
        if args.chat and is_bare and isinstance(body.get("prompt"), str):
            chat = [{"role": "user", "content": body["prompt"]}]
            request = request.changed(prompt=None, messages=chat)._replace(path=CHAT)
            self.changes["--chat made the text a user's message"] += 1
        if args.model:
            request = self._set(request, "--model", model=args.model)
        if args.max_tokens or is_bare:
            cause = "--max-tokens" if args.max_tokens else "the default for bare prompts"
            request = self._set(request, cause, **limited(request, args.max_tokens or BARE_TOKENS))
        elif request.path == MESSAGES and body.get("max_tokens") is None:
            # This API requires a limit.
            request = self._set(request, "graft", **limited(request, BARE_TOKENS))
        if args.temperature is not None:
            request = self._set(request, "--temperature", temperature=args.temperature)
            # vLLM refuses a greedy n > 1.
            if args.temperature == 0 and body.get("n") not in (None, 1):
                request = self._set(request, "--temperature", n=1)
        elif is_bare:
            cause = "the default for bare prompts"
            request = self._set(request, cause, temperature=BARE_TEMPERATURE)
        request = self._set(request, "graft", **{name: None for name in _DROPPED if body.get(name)})
        if request.path == RESPONSES:
            request = self._set(request, "graft", store=False)
        return request

    def _set(self, request: Request, cause: str, **fields: Any) -> Request:
        for name, value in fields.items():
            if (old := request.body.get(name)) != value:
                change = f"{'set' if old is None else 'overrode'} {name} to {value}"
                self.changes[f"{cause} {f'removed {name}' if value is None else change}"] += 1
        return request.changed(**fields)


def limit_of(request: Request) -> int | None:
    return next(filter(None, (_as_count(request.body.get(name)) for name in _LIMITS)), None)


def _as_count(value: Any) -> int:
    """Read a count as the server does, which takes 5.0 and "5" too. Anything else gives 0."""
    found = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(found[1]) if found else 0


def limited(request: Request, tokens: int) -> dict[str, Any]:
    """Return the fields that give the request this token limit, by the names that it uses."""
    usual = "max_output_tokens" if request.path == RESPONSES else "max_tokens"
    names = [name for name in _LIMITS if name in request.body]
    if not (request.path == CHAT and "max_completion_tokens" in names):
        names.append(usual)
    if _as_count(request.body.get("min_tokens")) > tokens:
        names.append("min_tokens")
    fields: dict[str, Any] = dict.fromkeys(names, tokens)
    match request.body.get("thinking"):
        # The server refuses a budget that the limit makes unreachable. Adaptive sets none.
        case {"budget_tokens": budget} if request.path == MESSAGES and _as_count(budget) >= tokens:
            fields["thinking"] = {"type": "adaptive"}
    return fields


def _seed(request: Request, default: int) -> Any:
    """Return the request's own seed, or else the default. The Messages API takes no seed."""
    own = request.body.get("seed")
    return default if own is None and request.path != MESSAGES else own


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.most_common(10))
