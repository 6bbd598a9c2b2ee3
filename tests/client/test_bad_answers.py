"""A server that answers wrongly, or not at all, gives a message and no traceback."""

import asyncio
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from graft.cli import main
from graft.client import status
from graft.client.api import Api
from graft.errors import GraftError


@contextlib.contextmanager
def answering(*replies):
    """Each request gets the next: a text, an error code, or None for a closed connection."""
    remaining = iter(replies)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *words): ...

        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            if (reply := next(remaining)) is not None:
                self.send_response(200 if isinstance(reply, str) else reply)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(str(reply).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("listing", ['{"data": []}', "{}", "[]", "null", '{"data": [{"id": 1}]}'])
def test_a_listing_with_no_model_is_named(listing, capsys):
    async def model(url):
        async with Api(url) as api:
            return await api.model()

    with answering(listing, listing) as url:
        with pytest.raises(GraftError, match="/v1/models lists no model"):
            asyncio.run(model(url))
        assert main(["drift", url]) == 1
    assert "/v1/models lists no model" in capsys.readouterr().err


@pytest.mark.parametrize("reply", ['{"choices": []}', '{"choices": [{"token_ids": null}]}', "7"])
def test_drift_names_an_answer_without_tokens(reply, capsys):
    with answering(reply) as url:
        assert main(["drift", url, "--model", "m", "--context", "1"]) == 1
    assert "did not answer as vLLM does" in capsys.readouterr().err


def generated(tokens):
    return f"vllm:generation_tokens_total {tokens}\n"


def test_watching_outlives_failed_polls_and_restarts(monkeypatch, capsys):
    rises = []

    def screen(url, before, now, seconds):
        rises.append(now.samples[0].value - before.samples[0].value)
        if len(rises) == 3:
            raise KeyboardInterrupt
        return ""

    monkeypatch.setattr(status, "screen", screen)
    script = [503, *map(generated, (100, 101)), None, None, "<html>"]
    script += map(generated, (200, 202, 5, 8))
    with answering(*script) as url:
        assert main(["status", url, "--watch", "--seconds", "0.001"]) == 130
    assert rises == [1, 2, 3]
    assert "answered 503" in capsys.readouterr().out


def test_without_watching_a_failed_poll_is_an_error():
    with answering(generated(1), 503) as url:
        assert main(["status", url, "--seconds", "0.001"]) == 1
