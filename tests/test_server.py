"""A real server with trees, and `graft drift` as its client."""

import json
import urllib.error
import urllib.request

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from graft.cli import main
from graft.client import drift
from tests.engines import engine
from tests.servers import API_KEY, server
from tests.tree.traffic import SCHEMA

pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def star(models, tmp_path_factory):
    flags = ["--drafter", models.standalone, "--tree", "star", "--width", "3"]
    flags += ["--tokenizer", models.json_tokenizer]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "xlam"]
    with server(tmp_path_factory.mktemp("server"), models.dense, *flags) as started:
        yield started


@pytest.fixture
def check(star, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)

    def run(*flags):
        code = main(["drift", f"{star.url}/v1/", "--runs", "3", "--max-tokens", "3", *flags])
        return code, "".join(capsys.readouterr())

    return run


def test_it_says_that_it_is_emulated_and_answers_a_chat_through_a_tree(star):
    assert "EMULATED" in star.log.read_text()
    assert star.chat()["usage"]["completion_tokens"] == 8
    steps = star.metric("vllm:spec_decode_num_drafts_total")
    assert star.metric("vllm:spec_decode_num_draft_tokens_total") == 12 * steps > 0


def test_only_the_probes_and_the_metrics_answer_without_the_key(star):
    for path in ("/health", "/ping", "/version", "/metrics"):
        assert urllib.request.urlopen(star.url + path).status == 200
    for path in ("/invocations", "/tokenize"):
        body = {"prompt": "abc", "max_tokens": 1}
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(star.url + path, json.dumps(body).encode())
        assert json.loads(star.fetch(path, body))


def test_streams_and_tool_calls_are_those_without_speculation(star, models):
    options = {"seed": 3, "max_tokens": 24, "frequency_penalty": 0.2}
    grammar = StructuredOutputsParams(json=SCHEMA)
    with engine(models.dense, tokenizer=models.json_tokenizer) as plain:
        free = SamplingParams(**options, ignore_eos=True)
        forced = SamplingParams(**options, structured_outputs=grammar)
        text, arguments = (
            each.text for each in plain.generate(["abg"] * 2, [free, forced]).outputs
        )

    body = options | {"messages": [{"role": "user", "content": "abg"}], "ignore_eos": True}
    events = star.fetch("/v1/chat/completions", body | {"stream": True}).split("data: ")[1:-1]
    assert "".join(json.loads(each)["choices"][0]["delta"]["content"] for each in events) == text

    tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
    choice = {"type": "function", "function": {"name": "note"}}
    answer = star.chat(**body | {"ignore_eos": False}, tools=[tool], tool_choice=choice)
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == json.loads(arguments)


def test_drift_finds_none_and_misses_the_prefix_cache(star, check):
    code, report = check("--context", "200")
    assert (code, "No drift: 3 runs with 200 tokens of context" in report) == (0, True)
    assert star.metric("vllm:prefix_cache_hits_total") == 0


def test_drift_reports_a_server_that_does_not_repeat_itself(check, monkeypatch):
    call = drift._complete
    monkeypatch.setattr(drift, "_complete", lambda api, body: call(api, body | {"temperature": 2}))
    code, report = check("--context", "9", "--max-tokens", "10")
    assert (code, "DRIFT: 3 runs" in report, ", and was " in report) == (drift.DRIFTED, True, True)


def test_drift_names_the_first_logprob_and_the_first_token_that_differ():
    first, other = ((1, -0.5), (2, -0.5), (3, -0.5)), ((1, -0.5), (2, -0.75), (4, -0.5))
    expected = "the logprob of token 2 is off by -0.25; token 3 is 4, and was 3"
    assert drift.describe(other, first) == expected


@pytest.mark.parametrize("text", [b"ab\ncd", b"\xef\xbb\xbfab\r\ncd"])
def test_drift_reads_a_prompt_as_it_was_saved(check, tmp_path, text):
    (tmp_path / "prompt").write_bytes(text)
    assert "with 5 tokens of context" in check("--prompt", str(tmp_path / "prompt"))[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--runs", "1"], "--runs from 2"),
        (["--model", "other"], "answered 404"),
        ([], "answered 400"),
    ],
)
def test_drift_names_what_is_wrong(check, flags, cause):
    code, report = check(*flags)
    assert (code, cause in report) == (1, True)


def test_drift_asks_for_the_api_key(check, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    assert "Set VLLM_API_KEY" in check()[1]
