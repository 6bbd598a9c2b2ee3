"""`graft drift` sends one greedy request to a server many times, and compares the answers."""

import argparse
import asyncio
import random
import uuid
from pathlib import Path
from typing import Any

from graft.client.address import DEFAULT_URL
from graft.client.api import Api
from graft.errors import GraftError

DRIFTED = 3  # the exit code; 1 and 2 are errors
_TIMEOUT_SECONDS = 1800
_MAX_PROMPT_BYTES = 32 << 20
_WORDS = "river stone market winter engine letter garden signal copper window harbor pencil"

Answer = tuple[tuple[int, float], ...]  # each token, with its logprob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help="%(default)s")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--runs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=32, help="default: %(default)s")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--context", type=int, default=6000, help="tokens (default: %(default)s)")
    prompt.add_argument("--prompt", type=Path, metavar="FILE", help="your own text, in UTF-8")


def run(args: argparse.Namespace) -> int:
    if not (args.runs >= 2 and args.max_tokens >= 1 and 1 <= args.context <= 1 << 21):
        raise GraftError("Give --runs from 2, --max-tokens from 1 and --context from 1 to 2097152.")
    return asyncio.run(_repeat(args))


async def _repeat(args: argparse.Namespace) -> int:
    request = _own_prompt(args.prompt) if args.prompt else _made_up_prompt(args.context)
    request |= {
        "max_tokens": args.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }

    answers: list[Answer] = []
    async with Api(args.url, _TIMEOUT_SECONDS) as api:
        request["model"] = args.model or await api.model()
        for number in range(1, args.runs + 1):
            # A cached prefix would skip the prefill, and be rounded differently from the first run.
            answer, context = await _complete(api, request | {"cache_salt": uuid.uuid4().hex})
            answers.append(answer)
            print(f"run {number}: {describe(answer, answers[0])}", flush=True)

    distinct = len(set(answers))
    runs = f"{args.runs} runs with {context} tokens of context"
    if distinct == 1:
        print(f"No drift: {runs} gave the same tokens and logprobs.")
        return 0
    print(f"DRIFT: {runs} gave {distinct} different answers.")
    return DRIFTED


def describe(answer: Answer, first: Answer) -> str:
    if answer == first:
        return f"{len(answer)} tokens" if answer is first else "the same"
    findings = []
    for position, (own, expected) in enumerate(zip(answer, first, strict=False), 1):
        if own[0] != expected[0]:
            findings.append(f"token {position} is {own[0]}, and was {expected[0]}")
            break
        if own[1] != expected[1] and not findings:
            findings.append(f"the logprob of token {position} is off by {own[1] - expected[1]:.3g}")
    return "; ".join(findings) or f"{len(answer)} tokens, and were {len(first)}"


async def _complete(api: Api, request: dict[str, Any]) -> tuple[Answer, int]:
    """Return the answer, and the prompt's length in tokens."""
    reply = await api.json("/v1/completions", request)
    try:
        choice = reply["choices"][0]
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        return tuple(pairs), reply["usage"]["prompt_tokens"]
    except (LookupError, TypeError, ValueError):
        raise GraftError(
            f"{api.address} did not answer as vLLM does, with token ids and logprobs: "
            f"{str(reply)[:200]}"
        ) from None


def _made_up_prompt(tokens: int) -> dict[str, Any]:
    text = " ".join(random.Random(0).choices(_WORDS.split(), k=tokens))
    return {"prompt": text, "truncate_prompt_tokens": tokens}


def _own_prompt(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_PROMPT_BYTES:
        raise GraftError(f"{path} is over the limit of {_MAX_PROMPT_BYTES >> 20} MiB.")
    try:
        return {"prompt": path.read_text(encoding="utf-8-sig")}
    except UnicodeDecodeError as error:
        raise GraftError(f"{path} is not UTF-8 text: {error}") from None
