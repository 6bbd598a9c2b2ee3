"""A real server whose tree delivers a whole tool call in one step."""

import json

import pytest

from tests.models import _tokenizer
from tests.servers import server

pytestmark = pytest.mark.emulated

MARKERS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
OPEN_ALL, OPEN, SEPARATOR, CLOSE, CLOSE_ALL = (f"<｜tool▁{each}｜>" for each in MARKERS)  # noqa: RUF001
CALL = [OPEN_ALL, OPEN, "g", SEPARATOR, "{}", CLOSE, CLOSE_ALL]


@pytest.fixture(scope="module")
def tree(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    tokenizer = _tokenizer(CALL)
    tokenizer.add_tokens(CALL)
    tokenizer.save_pretrained(folder)
    flags = ["--tree", "best-first", "--nodes", "15", "--memory", "1024"]
    flags += ["--tokenizer", str(folder), "--enable-auto-tool-choice"]
    with server(folder, models.dense, *flags, "--tool-call-parser", "deepseek_v31") as started:
        yield started


def stream(server, path, body):
    """Returns the chunks' choices, and the usage."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    events = [*map(json.loads, server.fetch(path, body).split("data: ")[1:-1])]
    return [each["choices"][0] for each in events[:-1]], events[-1]["usage"]


def test_a_streamed_call_survives_a_step_of_several_tokens(tree):
    body = {
        "messages": [{"role": "user", "content": "g"}],
        "tools": [{"type": "function", "function": {"name": "g"}}],
        "structured_outputs": {"choice": ["".join(CALL)]},
        "max_tokens": 16,
    }
    choices, usage = stream(tree, "/v1/chat/completions", body)
    calls = [call["function"] for each in choices for call in each["delta"].get("tool_calls", [])]
    assert ["".join(call.get(part) or "" for call in calls) for part in ("name", "arguments")] == [
        "g",
        "{}",
    ]
    assert (choices[-1]["finish_reason"], usage["completion_tokens"]) == ("tool_calls", 8)
    assert tree.metric("vllm:spec_decode_num_accepted_tokens_total") >= 4


def test_a_stop_string_within_a_step_cuts_the_tokens_and_their_logprobs(tree):
    body = {"prompt": [1, 2, 3], "max_tokens": 12, "seed": 1, "ignore_eos": True}
    body |= {"logprobs": 1, "return_token_ids": True}
    # The memory keeps this answer, so that the next two arrive in long steps.
    whole = json.loads(tree.fetch("/v1/completions", body))["choices"][0]
    texts = whole["logprobs"]["tokens"]
    stop = "".join(texts[3:6])
    count = next(n for n in range(12) if stop in "".join(texts[:n]))
    accepted = tree.metric("vllm:spec_decode_num_accepted_tokens_total")
    cut = json.loads(tree.fetch("/v1/completions", body | {"stop": stop}))
    assert tree.metric("vllm:spec_decode_num_accepted_tokens_total") - accepted > count
    streamed, usage = stream(tree, "/v1/completions", body | {"stop": stop})
    assert [len(each["token_ids"]) for each in streamed] == [1] * count
    assert usage["completion_tokens"] == cut["usage"]["completion_tokens"] == count
    for parts in (cut["choices"], streamed):
        assert "".join(each["text"] for each in parts) == whole["text"].partition(stop)[0]
        assert [t for each in parts for t in each["token_ids"]] == whole["token_ids"][:count]
        logprobs = [p for each in parts for p in each["logprobs"]["token_logprobs"]]
        assert logprobs == pytest.approx(whole["logprobs"]["token_logprobs"][:count], abs=1e-4)
