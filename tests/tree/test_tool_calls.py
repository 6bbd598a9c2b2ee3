"""Streamed tool calls through real servers, against no speculation. With --gpu, in CUDA graphs."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from graft import emulator
from tests.engines import NEAR_TIE
from tests.servers import server

pytestmark = pytest.mark.thorough if emulator.requested() else []

PAIR = Path(__file__).parents[1] / "pairs/dense"
WORDS = Tokenizer.from_file(str(PAIR / "target/tokenizer.json"))
# JSON allows any amount of space, and the model would write nothing else.
NO_SPACE = {each: -100 for each in range(WORDS.get_vocab_size()) if WORDS.decode([each]).isspace()}
FIELDS = {"path": {"type": "string", "maxLength": 6}, "mode": {"enum": ["read", "write"]}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
TOOL = {"name": "open", "strict": True, "parameters": SCHEMA | {"additionalProperties": False}}
# So small a model never calls a tool by itself. Under this pattern it does, after some text.
CALL = (
    r'[a-z ]{3,9}<tool_call>\{"name": "open", '
    r'"arguments": \{"path": "[a-z]{2,6}", "mode": "(read|write)"\}\}</tool_call>'
)
CHOICES = {
    "named": {"tool_choice": {"type": "function", "function": {"name": "open"}}},
    "required": {"tool_choice": "required", "parallel_tool_calls": False},
    "auto": {"tool_choice": "auto", "structured_outputs": {"regex": CALL}},
}
CASES = [(choice, text) for choice in CHOICES for text in ("def read(path):", "import os")]
FLAGS = [
    *("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--max-model-len=512"),
    "--chat-template={{ messages[0].content }}",
    *("--max-num-seqs=8", f"--kv-cache-memory-bytes={128 << 20}", "--gpu-memory-utilization=0.02"),
]


def stream(started, choice, text):
    body = CHOICES[choice] | {
        "messages": [{"role": "user", "content": text}],
        "tools": [{"type": "function", "function": TOOL}],
    }
    body |= {"stream": True, "temperature": 0, "max_tokens": 128, "logit_bias": NO_SPACE}
    body |= {"logprobs": True, "top_logprobs": 8, "return_tokens_as_token_ids": True}
    events = started.fetch("/v1/chat/completions", body).split("data: ")[1:-1]
    chunks = [json.loads(each)["choices"][0] for each in events]
    calls = [call for each in chunks for call in each["delta"].get("tool_calls", [])]
    answer = {
        part: "".join(each["function"].get(part) or "" for each in calls if each["index"] == 0)
        for part in ("name", "arguments")
    }
    answer["content"] = "".join(each["delta"].get("content") or "" for each in chunks)
    tokens = [token for each in chunks for token in (each.get("logprobs") or {}).get("content", [])]
    return answer | {"finish_reason": chunks[-1]["finish_reason"]}, tokens


def answers(folder, *flags):
    with (
        server(folder, str(PAIR / "target"), *FLAGS, *flags) as started,
        ThreadPoolExecutor(len(CASES)) as users,
    ):
        found = [*users.map(lambda case: stream(started, *case), CASES)]
        return found, started.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_forced_and_automatic_calls_differ_only_at_near_ties(tmp_path):
    expected, _ = answers(tmp_path, "--enforce-eager")
    trees = ("--drafter", str(PAIR / "dflash"), "--tree", "best-first", "--nodes", "15")
    found, accepted = answers(tmp_path, *trees)
    assert accepted > 10 * len(CASES)
    for (answer, tokens), (wanted, own_tokens) in zip(found, expected, strict=True):
        assert answer["name"] == "open" and json.loads(answer["arguments"]).keys() == FIELDS.keys()
        assert tokens and answer["finish_reason"] != "length"
        for token, own in zip(tokens, own_tokens, strict=False):
            if token["token"] != own["token"]:
                best = {each["token"]: each["logprob"] for each in own["top_logprobs"]}
                assert own["logprob"] - best[token["token"]] <= NEAR_TIE
                break
        else:
            assert answer == wanted
