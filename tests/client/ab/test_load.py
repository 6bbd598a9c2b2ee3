import asyncio
import threading
from types import SimpleNamespace

import pytest

from graft.client.ab import figures, load
from graft.client.ab.load import Load
from graft.client.ab.stream import Timing, timed
from graft.client.api import Api
from graft.client.prompts.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Request
from graft.errors import GraftError
from tests.client.ab.fake_server import events, fake_server, message_events

TEXT = Request.of("a")


def call(function, *arguments, **script):
    async def with_api(url):
        async with Api(url) as api:
            return await function(api, *arguments)

    with fake_server(**script) as (url, seen):
        return asyncio.run(with_api(url)), seen


@pytest.mark.parametrize(
    ("path", "body", "tokens", "later"),
    [
        (CHAT, {"stream": False, "stream_options": None}, 4, 3),
        (CHAT, {"n": 3}, 12, 3),
        (CHAT, {"include_reasoning": False}, 4, 3),
        (RESPONSES, {}, 4, 3),
        (MESSAGES, {}, 4, 3),
        (COMPLETIONS, {"use_beam_search": True, "stream": True}, 4, 0),
    ],
)
def test_every_token_of_a_stream_is_counted(path, body, tokens, later):
    timing, _ = call(timed, Request(path, body | {"model": "m"}), 0)
    assert (timing.tokens, timing.later_tokens) == (tokens, later)
    assert sum(count for _, count in timing.arrivals) == pytest.approx(tokens)


@pytest.mark.parametrize(
    ("path", "cut", "end", "cause"),
    [
        (CHAT, -2, [], "ended before"),
        (CHAT, -2, [{"choices": [{"index": 1, "finish_reason": "abort"}]}], "ended before"),
        (MESSAGES, -2, [], "ended before"),
        (MESSAGES, 0, [*message_events(stop_reason=None)], "ended before"),
        (MESSAGES, -2, [{"type": "error", "error": {"message": "lost"}}], "lost"),
        (RESPONSES, -1, [], "ended before"),
        (RESPONSES, -1, [{"type": "response.failed", "response": {"error": "lost"}}], "lost"),
        (RESPONSES, -1, [{"type": "error", "message": "lost"}], "lost"),
    ],
)
def test_a_stream_with_an_unfinished_choice_fails(path, cut, end, cause):
    with pytest.raises(GraftError, match=cause):
        call(timed, Request(path, {"n": 2}), 0, events=lambda *sent: [*events(*sent)][:cut] + end)


@pytest.mark.parametrize(("requests", "speed"), [(4, 3 / 3), (3, 3 / 100)])
def test_the_throughput_leaves_out_a_last_answer_that_runs_alone(monkeypatch, requests, speed):
    """Each answer has one token. The first takes 100 s, and the other user's take 1 s each."""
    clock, lengths = [0], iter([100, 1, 1, 1])

    async def answer(api, request, due):
        took = next(lengths)
        await asyncio.sleep(0.2 if took == 100 else 0)
        clock[0] = due + took
        return Timing(1, took, took, due, 0, [(took, 1)])

    monkeypatch.setattr(load, "timed", answer)
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    result, _ = call(load.measure, [TEXT] * requests, Load(concurrency=2))
    assert result["tokens_a_second"] == speed
    assert result["first_token_p99_ms"] > 90_000


def test_arrivals_do_not_wait_for_answers():
    all_came = threading.Barrier(12, timeout=60)
    result, _ = call(load.measure, [TEXT] * 12, Load(rate=1000), before_answer=all_came.wait)
    assert (result["requests"], result["errors"]) == (12, [])


def test_arrivals_are_seeded_and_timed_from_when_they_were_due(monkeypatch):
    def offsets(seed):
        due = []

        async def record(api, request, moment):
            due.append(moment)
            return Timing(1, 1, 1, moment)

        monkeypatch.setattr(load, "timed", record)
        call(load.measure, [TEXT], Load(rate=10_000, seconds=0.04, ramp=0.01, seed=seed))
        return [round(each - due[0], 6) for each in due]

    first = offsets(1)
    assert first == pytest.approx(offsets(1), abs=2e-6) and first != offsets(2)
    assert 430 < len(first) < 570 and first[-1] <= 0.05


def test_each_user_has_one_request_under_way(monkeypatch):
    under_way, counts = set(), []

    async def record(api, request, due):
        under_way.add(salt := request.body["cache_salt"])
        counts.append(len(under_way))
        await asyncio.sleep(0)
        under_way.remove(salt)
        return Timing(1, 1, 1, due)

    monkeypatch.setattr(load, "timed", record)
    call(load.measure, [TEXT] * 20, Load(3))
    assert len(counts) == 20 and max(counts) == 3


def test_only_what_falls_in_the_window_counts():
    early = Timing(3, 1, 3, 8, 2, [(1, 1), (3, 2)])
    late = Timing(5, 0.5, 9, 11, 4, [(0.5, 1), (9, 4)])
    result = figures.of([early, late], 10, 12)
    assert result["tokens_a_second"] == (2 + 1) / 2
    assert (result["first_token_p99_ms"], result["token_p99_ms"]) == (500, 1000)
    assert set(figures.of([], 0, 1).values()) == {None}


def test_the_percentiles_are_of_the_requests():
    result = figures.of([Timing(2, n / 1e3, 3 * n / 1e3, 0, 1) for n in range(1, 102)], 0, 1)
    found = [result[f"{name}_p{n}_ms"] for name in ("first_token", "token") for n in (50, 95, 99)]
    assert found == pytest.approx([51, 96, 100, 102, 192, 200])
