"""Responses are those of one token a step. vLLM's API server is real, and its engine recites."""

import importlib.util
import json
import random
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine import EngineCoreRequest

from graft.engine import streams
from scripts.lib.scripted_server import use_parsers
from tests.engine.parser_texts import SCHEMA, TOOL, call_for, thought_for
from tests.engines import thorough

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore:max_tokens is deprecated")]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USAGE = {"stream_options": {"include_usage": True}}
TALK = {"messages": [{"role": "user", "content": "!"}], "max_tokens": 400}
FUNCTIONS = {"tools": [{"type": "function", "function": TOOL}]}
BODIES = {
    CHAT: TALK | FUNCTIONS | USAGE,
    COMPLETIONS: {"prompt": "!", "max_tokens": 400} | USAGE,
    "/invocations": TALK | FUNCTIONS | USAGE,
    "/v1/messages": TALK | {"tools": [{"name": "weather", "input_schema": SCHEMA}]},
    "/v1/responses": {"input": "!", "tools": [{"type": "function", **TOOL}]},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 400}},
}
if importlib.util.find_spec("cohere"):  # vLLM serves this route only with Cohere's SDK
    BODIES["/cohere/v2/chat"] = TALK | FUNCTIONS
PARSED = [path for path in BODIES if path not in (COMPLETIONS, "/inference/v1/generate")]
UNBUILT = {"openai", "openai_gptoss"}  # Harmony downloads its vocabulary
if not importlib.util.find_spec("cohere_melody"):
    UNBUILT |= {"cohere_command3", "cohere_command4"}
# In a stream these pass all text on as content, by design or for want of their own tokenizer.
IDLE = {"minimax_m2_append_think", "hunyuan_a13b", "mistral"}
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}}
TOOL_PARSERS = sorted({*ToolParserManager.list_registered()} - UNBUILT)
REASONING_PARSERS = sorted({*ReasoningParserManager.list_registered()} - UNBUILT)


def in_steps(tokens, rng):
    """A prefill gives one token, and a tree up to 32."""
    steps, rest = [tokens[:1]], tokens[1:]
    while rest:
        size = rng.choice([1, 2, 3, 5, 32])
        steps, rest = [*steps, rest[:size]], rest[size:]
    return steps


def respond(server, path, steps, is_stock=False, **options):
    body = {"model": "m", "stream": True} | BODIES[path] | options
    if not body["stream"]:
        body.pop("stream_options", None)
    with mock.patch.object(
        streams, "needs_splitting", (lambda _: False) if is_stock else streams.needs_splitting
    ):
        return server.post(path, body, steps)


def compare(server, path, text, seed=0, **options):
    """Returns stock vLLM's events at one token a step, and ours at several."""
    tokens = server.tokens(text)
    expected = respond(server, path, [[each] for each in tokens], is_stock=True, **options)
    assert not any(event.get("error") for event in expected)
    return expected, respond(server, path, in_steps(tokens, random.Random(seed)), **options)


def choices(events, index=0):
    return [each for event in events for each in event["choices"] if each["index"] == index]


def joined(events, field):
    return "".join(each["delta"].get(field) or "" for each in choices(events))


def called(events):
    calls = [call for each in choices(events) for call in each["delta"].get("tool_calls", [])]
    return "".join(call.get("function", {}).get("name") or "" for call in calls)


def on_each_api(names, left_out=()):
    """vLLM itself fails on the Responses API with the parsers that are `left_out` there."""
    return [
        (name, path) if path == CHAT else thorough(name, path)
        for name in names
        for path in PARSED
        if not (name in left_out and path == "/v1/responses")
    ]


@pytest.mark.parametrize(
    ("name", "path"), on_each_api(TOOL_PARSERS, left_out=("dots", "hy_v3", "hy_v4", "step3"))
)
def test_each_tool_parser_streams_as_with_one_token_a_step(scripted, name, path):
    use_parsers(scripted.app, tool=name)
    expected, ours = compare(scripted, path, call_for(name, scripted.tokenizer), seed=name)
    assert ours == expected
    if path == CHAT and name != "phi4_mini_json":  # which streams nothing
        assert called(ours) == "weather"


@pytest.mark.parametrize(("name", "path"), on_each_api(REASONING_PARSERS))
def test_each_reasoning_parser_streams_as_with_one_token_a_step(scripted, name, path):
    use_parsers(scripted.app, reasoning=name)
    expected, ours = compare(
        scripted, path, thought_for(name, scripted.tokenizer), name, **THINKING
    )
    assert ours == expected
    if path == CHAT and name not in IDLE:
        assert "Hm" in joined(ours, "reasoning")


@pytest.fixture
def deepseek(scripted):
    use_parsers(scripted.app, "deepseek_v31", "deepseek_r1")
    return "<think>Hm, Tromsø.</think>I will ask." + call_for("deepseek_v31", scripted.tokenizer)


def test_stock_vllm_loses_a_call_and_leaks_a_marker_in_a_step_of_several_tokens(scripted, deepseek):
    tokens = scripted.tokens(deepseek)
    steps = [tokens[:3], tokens[3:20], tokens[20:]]
    stock, ours = (respond(scripted, CHAT, steps, is_stock) for is_stock in (True, False))
    assert (called(stock), joined(stock, "reasoning")) == ("", "<think>Hm, Tromsø.")
    assert (called(ours), joined(ours, "reasoning")) == ("weather", "Hm, Tromsø.")
    assert [choices(each)[-1]["finish_reason"] for each in (stock, ours)] == ["stop", "tool_calls"]


@pytest.mark.parametrize("path", [path for path in BODIES if path != COMPLETIONS])
def test_each_api_streams_as_with_one_token_a_step_even_to_a_slow_reader(
    scripted, deepseek, monkeypatch, path
):
    expected, ours = compare(scripted, path, deepseek)
    assert ours == expected
    steps = [[each] for each in scripted.tokens(deepseek)]
    monkeypatch.setattr(scripted.core, "pause", 0)
    assert respond(scripted, path, steps, is_stock=True) != expected
    assert respond(scripted, path, steps) == expected


def outcome(events, index):
    """What a choice of a completion adds up to, wherever its chunks end."""
    parts = choices(events, index)
    text, ids = "".join(each["text"] for each in parts), [t for e in parts for t in e["token_ids"]]
    return text, ids, parts[-1]["finish_reason"], parts[-1]["stop_reason"], events[-1]["usage"]


@pytest.mark.parametrize("seed", range(16))
def test_stop_strings_and_limits_end_a_step_where_single_tokens_would(scripted, deepseek, seed):
    rng = random.Random(seed)
    starts = rng.sample(range(len(deepseek) - 4), 3)
    options = {
        "stop": [deepseek[start : start + rng.randint(1, 9)] for start in starts][: seed % 4],
        "include_stop_str_in_output": rng.random() < 0.3,
        "min_tokens": rng.choice([0, 0, 3, 11]),
        "max_tokens": rng.choice([13, 400, 400]),
        "n": rng.choice([1, 2]),
        "stream_interval": rng.choice([1, 1, 4]),
        "return_token_ids": True,
    }
    indices = range(options["n"])
    expected, ours = compare(scripted, CHAT, deepseek, seed, **options)
    assert [choices(ours, i) for i in indices] == [choices(expected, i) for i in indices]
    assert ours[-1] == expected[-1] and ours[-1]["usage"]["completion_tokens"]
    expected, ours = compare(scripted, COMPLETIONS, deepseek, seed, **options)
    assert [outcome(ours, i) for i in indices] == [outcome(expected, i) for i in indices]
    for path in (CHAT, COMPLETIONS):
        expected, ours = compare(scripted, path, deepseek, seed, **options, stream=False)
        assert ours == expected


@pytest.mark.parametrize("path", [*PARSED, COMPLETIONS])
def test_a_step_stays_one_chunk_where_no_parser_reads_it(scripted, path):
    use_parsers(scripted.app, reasoning="deepseek_r1" if path == COMPLETIONS else None)
    events = respond(scripted, path, [scripted.tokens("Rain all day.")])
    assert '"Rain all day."' in json.dumps(events[:-1])
    assert '"R"' not in json.dumps(events)


def test_an_abort_ends_a_split_stream_with_the_text_that_was_held_back(scripted, monkeypatch):
    async def read():
        params = SamplingParams(stop="never", output_kind=RequestOutputKind.DELTA)
        outputs = []
        async for output in scripted.engine.generate({"prompt_token_ids": [1]}, params, "mine"):
            outputs += output.outputs
            await scripted.engine.abort("mine")
        return outputs

    scripted.core.steps = [scripted.tokens("Rain all")[:-1], scripted.tokens(" day")]
    outputs = scripted.run(read())
    assert [each.text for each in outputs] == ["", "", "", "", "R", "a", "i", "n", " all"]
    assert [each.finish_reason for each in outputs] == [None] * 8 + ["abort"]


def test_what_comes_with_each_token_is_split_and_the_prompts_logprobs_go_out_once():
    params = SamplingParams(output_kind=RequestOutputKind.DELTA)
    request = EngineCoreRequest("0", [1], None, params, None, 0, None, None, None)
    collector = streams.TokenCollector(request, None, 1)
    logprobs, masks = [{5: Logprob(-1.0)}, {6: Logprob(-2.0)}], SamplingMask([[5, 7], [6]])
    step = CompletionOutput(0, "", [5, 6], -3.0, logprobs, None, "length", sampling_mask=masks)
    collector.put(RequestOutput("0", None, [1], [None], [step], finished=True))
    outputs = [*iter(collector.get_nowait, None)]
    assert [(each.prompt_logprobs, each.finished) for each in outputs] == [
        ([None], False),
        ([], True),
    ]
    assert [
        (each.logprobs, each.cumulative_logprob, each.sampling_mask.token_ids, each.finish_reason)
        for output in outputs
        for each in output.outputs
    ] == [(logprobs[:1], -1.0, [[5, 7]], None), (logprobs[1:], -3.0, [[6]], "length")]


def test_with_nothing_on_vllms_own_speculation_streams_as_stock(start_scripted, models, deepseek):
    drafter = {"method": "draft_model", "model": models.standalone, "num_speculative_tokens": 3}
    for variables, chunks in (({}, 1), ({"GRAFT_TRUNC": "0.3"}, 4)):
        server = start_scripted("--speculative-config", json.dumps(drafter), **variables)
        events = respond(server, CHAT, [server.tokens("Rain")])
        assert sum(bool(each["delta"].get("content")) for each in choices(events)) == chunks
        names = [each.cls.__name__ for each in server.app.user_middleware]
        assert ("RouteRecorder" in names) == bool(variables)
