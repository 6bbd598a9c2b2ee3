"""Passwords and keys reach only the server, and prompts never reach a stored report."""

import base64
import json
import random
from urllib.parse import quote

import pytest

from graft.cli import main
from graft.client.ab import command, greedy
from graft.client.ab.outputs import Token
from graft.client.address import Address, without_secrets
from graft.errors import GraftError
from tests.client.ab.fake_server import events, fake_server
from tests.client.test_bad_answers import answering

PROMPT = "my diagnosis"
BASIC = f"Basic {base64.b64encode(b'oak:hunter2/').decode()}"


def secret(url):
    return url.replace("://", "://oak:hunter2%2F@") + "/v1?key=hunter3#hunter4"


@pytest.fixture
def ab(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    monkeypatch.setattr("graft.client.ab.plots.svg", lambda *words: "")  # slow to draw
    monkeypatch.setenv("VLLM_API_KEY", "hunter5")

    def run(a, b, *records):
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, ["fine", *records])))
        flags = f"--prompts {log} --out {tmp_path} --rounds 2 --requests 2 --concurrency 2"
        code = main(["ab", a, b, *flags.split()])
        files = [(tmp_path / name).read_text() for name in ("ab.json", "ab.html")]
        return code, "".join(capsys.readouterr()), "".join(files)

    return run


def test_a_login_a_query_and_the_key_go_with_every_request_and_nowhere_else(ab):
    by_a, by_b = [], []
    with fake_server(heard=by_a) as (a, _), fake_server(heard=by_b) as (b, _):
        _, shown, stored = ab(secret(a), b, {"prompt": "a", "reject": 400})
    paths = ["/v1/models", "/metrics", "/v1/completions"]
    assert {*by_a} == {(f"{path}?key=hunter3", BASIC) for path in paths}
    assert {*by_b} == {(path, "Bearer hunter5") for path in paths}
    assert a in stored and "hunter" not in shown + stored and "oak" not in shown + stored


@pytest.mark.parametrize(
    ("fields", "event", "cause"),
    [
        ({"reject": 400}, None, "/v1/completions answered 400."),
        ({"reject": 500}, None, "/v1/completions answered 500."),
        ({}, {"error": {"message": PROMPT}}, "The stream ended in an error."),
        ({}, {"choices": [{"delta": {PROMPT: 1}}], "usage": {PROMPT: 1}}, "malformed: KeyError."),
    ],
)
def test_a_failure_is_stored_without_the_servers_words(ab, fields, event, cause):
    def failing(path, body):
        return [event] if body["prompt"] == PROMPT else events(path, body)

    with fake_server(events=failing) as (url, _):
        code, shown, stored = ab(url, url, {"prompt": PROMPT} | fields)
    assert code == command.REQUESTS_FAILED and "log.jsonl, line 2: " in stored and cause in stored
    assert "diagnosis" not in stored and (PROMPT in shown or "malformed" in cause)


def test_an_answer_that_repeats_its_prompt_is_shown_and_not_stored(ab, monkeypatch):
    ends = iter("ab")

    async def answers(*arguments):
        return [[Token(each, each, {"a": 0, "b": 0}) for each in [*PROMPT, next(ends)]]]

    monkeypatch.setattr(greedy, "answers", answers)
    with fake_server() as (url, _):
        _, shown, stored = ab(url, url)
    assert f"token 13, after {PROMPT!r}: A has 'a'" in shown
    assert "token 13: A has" in stored and "diagnosis" not in stored


@pytest.mark.parametrize("reply", [None, 401, "<html>", "{}"])
@pytest.mark.parametrize("words", ["status URL", "drift URL", "ab URL URL", "ctl off --url URL"])
def test_no_command_prints_a_secret_when_it_fails(words, reply, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "control").mkdir()
    with answering(*[reply] * 8) as url:
        assert main(words.replace("URL", secret(url)).split()) == 1
    shown = "".join(capsys.readouterr())
    assert url in shown and "hunter" not in shown


def test_status_and_drift_log_in(capsys):
    heard = []
    with fake_server(heard=heard) as (url, _):
        main(["drift", secret(url), "--context", "1"])
        main(["status", secret(url)])
    assert [header for _, header in heard] == [BASIC] * 3


def test_any_password_is_sent_whole_or_refused_unseen():
    generator, refused = random.Random(0), 0
    for _ in range(500):
        password = "".join(generator.choices(["zq", "1", *"/?#@:%[] é"], k=4)) + "zq"
        url = "http://oak:{}@host:1/v1/"
        address = Address.of(url.format(quote(password, safe="")))
        assert (str(address), address.login) == ("http://host:1", f"oak:{password}".encode())
        assert without_secrets(url.format(password)) == "http://host:1/v1/"
        try:
            assert str(Address.of(url.format(password))) == "http://host:1"
        except GraftError as error:
            assert "zq" not in str(error)
            refused += 1
    assert 0 < refused < 500
