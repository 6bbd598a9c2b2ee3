"""--memory keeps an answer only if its request could have had a cache salt."""

from collections import deque
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.v1.request import Request

from graft.engine import routes
from graft.experimental.tree.adapters.answers import Collector
from scripts.lib.scripted_server import use_parsers
from tests.engine.test_streams import BODIES, CHAT, respond

pytestmark = pytest.mark.emulated


def news(requests):
    """Takes the requests through the scheduler's side. Returns their owners, and what is kept."""

    def stamp(new, finished):
        step = SimpleNamespace(scheduled_new_reqs=new, finished_req_ids=finished)
        step.total_num_scheduled_tokens = 1
        return collector.collect(step)

    by_id = {each.request_id: each for each in requests}
    collector = Collector(by_id)
    owners = stamp([SimpleNamespace(req_id=name) for name in by_id], set()).owners
    for request in requests:
        request.append_output_token_ids([1, 2])
    ended = stamp([], set(by_id))
    return [*owners.values()], ended.answers if ended else []


def received(server, count):
    return [Request.from_engine_core_request(each, None) for each in server.core.requests[-count:]]


@pytest.mark.parametrize("path", BODIES)
def test_an_answer_is_kept_if_its_route_takes_a_salt(scripted, path):
    use_parsers(scripted.app)
    respond(scripted, path, [scripted.tokens("Rain")])
    assert len(news(received(scripted, 1))[1]) == (path != "/cohere/v2/chat")


def test_a_new_route_shares_nothing_even_if_it_calls_a_known_api(scripted):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    @scripted.app.post("/v1/new")
    async def new_route():
        request = ChatCompletionRequest(**BODIES[CHAT] | {"stream_options": None, "n": 2})
        return await scripted.app.state.openai_serving_chat.create_chat_completion(request)

    use_parsers(scripted.app)
    respond(scripted, CHAT, [scripted.tokens("Rain")], n=2)
    scripted.post("/v1/new", {}, [scripted.tokens("Rain")])
    (common, also_common, *private), answers = news(received(scripted, 4))
    assert [answer.owner for answer in answers] == [common, common] == [also_common] * 2
    assert len({common, *private}) == 3


@pytest.mark.parametrize(("salt", "kept"), [({}, 0), ({"cache_salt": "mine"}, 1)])
def test_with_no_route_only_a_salted_answer_is_kept(scripted, salt, kept):
    async def generate():
        async for _ in scripted.engine.generate({"prompt_token_ids": [1]} | salt, params, "mine"):
            pass

    params, scripted.core.steps = SamplingParams(), [scripted.tokens("Rain")]
    scripted.run(generate())
    assert len(news(received(scripted, 1))[1]) == kept
    assert params.extra_args is None


def test_an_answer_to_streamed_input_is_not_kept():
    request = Request("realtime", [1], SamplingParams(), None, resumable=True)
    request.streaming_queue = deque()  # as the scheduler does when it takes a resumable request
    assert news([request])[1] == []


def test_the_listed_routes_are_those_of_vllm_that_generate_and_take_a_salt(scripted):
    described = scripted.app.openapi()
    schemas = described["components"]["schemas"]
    salted = {name for name in schemas if "cache_salt" in schemas[name].get("properties", {})}
    found = {
        path
        for path, verbs in described["paths"].items()
        if any(f"/{name}'" in str(verbs.get("post", {}).get("requestBody")) for name in salted)
    }
    # /invocations has no schema, and passes its body on to chat or completions.
    generating = {path for path in found if not path.endswith("render")} | {"/invocations"}
    assert generating == routes._WITH_SALT
