"""Check what `graft ab` sends for a log of requests."""

import json
from collections import Counter

import pytest

from graft.cli import main
from graft.client.prompts.request import CHAT, COMPLETIONS, RESPONSES
from tests.client.ab.fake_server import events, fake_server, message_events

MARKUP = "<script>alert(1)</script>"
MESSAGES = [{"role": "user", "content": "a"}]
LOG = {
    CHAT: {
        "model": MARKUP,
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
        "chat_template_kwargs": {"enable_thinking": False},
        "max_completion_tokens": 900,
        "min_tokens": 20,
        "temperature": 0.7,
        "presence_penalty": 1.5,
        "n": 2,
        "seed": 0,
        "stream": False,
        "logprobs": False,
    },
    COMPLETIONS: {"prompt": [1, 2], "response_format": {"type": "json_object"}, "echo": True},
    RESPONSES: {"input": "a", "instructions": "b", "max_output_tokens": "30", "background": True},
}


@pytest.fixture
def ab(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    monkeypatch.setattr("graft.client.ab.plots.svg", lambda *words: "")  # slow to draw

    def run(records, *flags, by_b=events):
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        places = ["--prompts", str(log), "--out", str(tmp_path), "--rounds", "2"]
        load = [] if "--rate" in flags else ["--concurrency", "3"]
        with fake_server() as (a, seen), fake_server(events=by_b) as (b, run.seen_by_b):
            run.code = main(["ab", a, b, *places, *load, "--requests", "3", *flags])
        run.text = "".join(capsys.readouterr())
        run.greedy = {path: body for path, body in seen if not body.get("stream")}
        return [(path, body) for path, body in seen if body.get("stream")]

    return run


def test_bodies_go_whole_to_their_own_endpoints(ab, tmp_path):
    sent = dict(ab(LOG.values()))
    for path, body in LOG.items():
        own = {name: body[name] for name in body.keys() - {"stream", "background"}}
        assert own.items() <= sent[path].items()
    assert not sent[COMPLETIONS].keys() & {"max_tokens", "temperature"}
    assert sent[RESPONSES]["model"] == "first" and "background" not in sent[RESPONSES]
    assert "In 1 of them, graft removed background." in ab.text and "overrode" not in ab.text
    assert "3 of 3 greedy answers are equal" in ab.text and "No request failed" in ab.text
    page = (tmp_path / "ab.html").read_text()
    assert "<script" not in page and "1 &lt;script&gt;" in page


def test_the_compared_answer_is_single_and_greedy_but_keeps_its_tools(ab):
    ab(LOG.values())
    chat = ab.greedy[CHAT]
    assert (chat["temperature"], chat["logprobs"], chat["max_completion_tokens"]) == (0, True, 512)
    assert chat["tools"] == LOG[CHAT]["tools"] and not chat.keys() & {"n", "presence_penalty"}
    assert ab.greedy[RESPONSES]["max_output_tokens"] == 30
    assert not ab.greedy[COMPLETIONS].keys() & {"echo", "max_tokens"}


def test_a_flag_overrides_a_field_by_its_own_name_and_says_so(ab):
    sent = dict(ab(LOG.values(), "--max-tokens", "9", "--temperature", "0", "--model", "mine"))
    limits = {
        CHAT: "max_completion_tokens",
        COMPLETIONS: "max_tokens",
        RESPONSES: "max_output_tokens",
    }
    for path, body in sent.items():
        assert {name: body[name] for name in body if "max_" in name} == {limits[path]: 9}
        assert (body["temperature"], body["model"]) == (0, "mine")
    assert (sent[CHAT]["n"], sent[CHAT]["min_tokens"]) == (1, 9)
    for change in (
        "--max-tokens overrode max_output_tokens to 9",
        "--model overrode model to mine",
    ):
        assert f"In 1 of them, {change}." in ab.text


@pytest.mark.parametrize(("flags", "paths"), [([], {CHAT, COMPLETIONS}), (["--chat"], {CHAT})])
def test_a_bare_prompt_gets_128_greedy_tokens(ab, flags, paths):
    sent = ab(["a", {"messages": MESSAGES, "id": 1}], *flags)
    assert {(body["max_tokens"], body["temperature"]) for _, body in sent} == {(128, 0)}
    assert dict(sent).keys() == paths


@pytest.mark.parametrize(("text", "equal"), [("x", 1), ("y", 0)])
def test_a_messages_body_goes_whole_to_its_endpoint_and_its_answers_are_compared(ab, text, equal):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    body = {"system": "b", "messages": MESSAGES, "max_tokens": 2000, "thinking": thinking}
    sent = ab([body], by_b=lambda *request: message_events(text))
    (compared,) = [each for _, each in sent if "temperature" in each]
    assert {path for path, _ in sent} == {"/v1/messages"} and "(1 Messages)" in ab.text
    assert body.items() <= sent[0][1].items()
    assert sent[0][1].keys() - body.keys() == {"model", "stream", "cache_salt"}
    assert (compared["max_tokens"], compared["thinking"]) == (512, {"type": "adaptive"})
    assert f"{equal} of 1 greedy answers are equal" in ab.text and "No request failed" in ab.text
    assert ("A has 'x', and B has 'y' (no logprobs)" in ab.text) != equal


def test_a_messages_body_with_no_limit_gets_one(ab):
    sent = ab([{"system": "b", "messages": MESSAGES, "top_k": 3}])
    assert {body["max_tokens"] for _, body in sent} == {128}


def test_the_requests_come_from_all_of_the_file_and_none_repeats(ab):
    numbers = [int(body["prompt"]) for _, body in ab(map(str, range(5000)))]
    assert len(set(numbers)) == 9 and max(numbers) > 2500
    assert "Requests: 64 of 5,000" in ab.text


def test_a_kept_cache_is_shared_within_a_side_and_a_tenant(ab):
    records = [{"prompt": f"{n}", "cache_salt": f"tenant {n % 2}"} for n in range(9)]
    salts = Counter(body["cache_salt"] for _, body in ab(records, "--keep-cache"))
    assert sorted(salts.values()) == [4, 5] and "will repeat" not in ab.text
    assert not salts.keys() & {body["cache_salt"] for _, body in ab.seen_by_b}


def test_each_rate_has_its_row(ab, tmp_path):
    ab(["a"], "--rate", "1000", "500")
    rows = json.loads((tmp_path / "ab.json").read_text())["summary"]
    assert [(row["rate"], row["concurrency"]) for row in rows] == [(500, None), (1000, None)]
    assert "500  tokens a second a user" in ab.text


@pytest.mark.parametrize(
    ("record", "remedy"),
    [({"prompt": "a", "model": "unknown"}, "--model overrides"), ({}, "--skip-broken leaves")],
)
def test_a_log_that_cannot_be_sent_stops_the_run_with_the_remedy(ab, record, remedy):
    ab([record])
    assert ab.code == 1 and "log.jsonl, line 1" in ab.text and remedy in ab.text
