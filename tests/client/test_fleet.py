"""`graft status` with several servers, and with --json."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from graft.cli import main


@contextlib.contextmanager
def replica(tokens, running=0, status=200):
    """Each reading of its metrics gives the next of `tokens`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                f"vllm:generation_tokens_total {next(tokens)}\n"
                f'vllm:num_requests_running{{model_name="m"}} {running}\n'
                'graft:setting{name="tree",value="path"} 1\n'.encode()
            )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def urls():
    with (
        replica(itertools.count(0, 50), running=3) as busy,
        replica(itertools.count(), status=503) as broken,
        replica(itertools.chain([900], itertools.repeat(7))) as restarted,
    ):
        yield [busy, broken, restarted]


def test_each_server_gets_a_row_even_if_another_is_down(urls, capsys):
    assert main(["status", *urls, "--seconds", "0.01"]) == 1
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[:3] for line in lines[2:5]] == [
        [urls[0], "path", "3"],
        [urls[1], "-", "-"],
        [urls[2], "path", "0"],
    ]
    assert f"{urls[1]}/metrics answered 503" in " ".join(lines[6])


def test_the_json_has_no_secret_and_no_rate_across_a_restart(urls, capsys):
    secret = urls[0].replace("//", "//me:S3CRET@") + "?key=S3CRET"
    assert main(["status", secret, urls[2], "--json", "--seconds", "0.01"]) == 0
    printed = capsys.readouterr().out
    assert "S3CRET" not in printed
    busy, restarted = json.loads(printed)["servers"]
    assert (busy["url"], busy["error"], busy["models"], busy["running"]) == (
        urls[0],
        None,
        ["m"],
        3,
    )
    assert busy["tokens_a_second"] > 0 == restarted["tokens_a_second"]
    assert busy["now"]["tokens_a_step"] == 1 and busy["now"]["estimated_speed_up"] is None
