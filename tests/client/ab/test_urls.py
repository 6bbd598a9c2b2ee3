"""Run `graft ab` on two scripted servers, which fail and differ on demand."""

import argparse
import contextlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from graft.cli import main
from graft.client.ab import command, options, sides, verdict
from graft.errors import GraftError

MARKUP = "<script>alert(1)</script>"


@contextlib.contextmanager
def scripted(bodies, last="z", gap=0.1, fault=None):
    """Answer "x" and `last`. With a `fault`, the prompt "bad" fails in that way."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *words): ...

        def reply(self, code, text):
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(
                200 if "models" in self.path else 404, json.dumps({"data": [{"id": MARKUP}]})
            )

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append((self.server.server_port, body))
            best = {"z": -1, MARKUP: -1 - gap}
            logprobs = {"tokens": ["x", last], "top_logprobs": [{"x": 0}, best]}
            choice = {"token_ids": [0, len(last)], "logprobs": logprobs, "finish_reason": "length"}
            is_bad = fault and body["prompt"] == "bad"
            if is_bad and (fault == "status" or not body.get("stream")):
                return self.reply(500, "out of order")
            event = {"choices": [choice | ({"finish_reason": None} if is_bad else {})]}
            text = json.dumps({"error": "lost"} if is_bad and fault == "event" else event)
            self.reply(200, f"data: {text}\n\n" if body.get("stream") else text)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def ab(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    monkeypatch.setattr("graft.client.ab.plots.svg", lambda *words: "<svg/>")  # slow to draw
    (tmp_path / "prompts.txt").write_text("good\nbad\n")
    flags = f"--prompts {tmp_path}/prompts.txt --out {tmp_path} --rounds 3 --requests 2".split()

    def run(*more, **script):
        bodies = []
        with scripted(bodies) as a, scripted(bodies, **script) as b:
            code = main(["ab", a, b, *flags, "--concurrency", "2", *more])
        text = "".join(capsys.readouterr())
        return code, text, code != 1 and json.loads((tmp_path / "ab.json").read_text()), bodies

    return run


def test_the_sides_alternate_on_the_same_requests_and_share_no_cache(ab):
    _, text, results, bodies = ab()
    assert [each["side"] for each in results["rounds"]] == [0, 1, 1, 0, 0, 1]
    assert len({body.pop("cache_salt") for _, body in bodies}) == len(bodies) == 2 * (2 + 6 + 2)
    a, b = (
        sorted(json.dumps(body) for own, body in bodies if own == port) for port in dict(bodies)
    )
    assert a == b
    assert results["version"] == 1 and "2 of 2 greedy answers are equal" in text


@pytest.mark.parametrize("fault", ["status", "event", "cut"])
def test_every_failed_request_is_counted(ab, fault):
    code, text, results, _ = ab(fault=fault)
    assert (code, results["failed"]) == (command.REQUESTS_FAILED, [0, 1 + 3 + 1])
    assert "prompts.txt, line 2: " in results["first_errors"][1]
    assert "FAILED requests on B: 5" in text and results["outputs"]["compared"] == 1


@pytest.mark.parametrize(("gap", "agree"), [(0.1, True), (2.0, False)])
def test_a_difference_is_shown_with_its_gap_and_stays_text(ab, tmp_path, gap, agree):
    code, text, results, _ = ab(last=MARKUP, gap=gap)
    assert (results["outputs_agree"], code == command.OUTPUTS_DIFFER) == (agree, not agree)
    assert f"token 2, after 'x': A has 'z', and B has '{MARKUP}' (logprob gap {gap:.3f})" in text
    page = (tmp_path / "ab.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "<svg" in page


def test_a_void_run_gives_no_verdict(ab, tmp_path, monkeypatch):
    def confirm(self):
        raise GraftError("The run is void.")

    monkeypatch.setattr(sides.Urls, "confirm", confirm)
    code, text, _, _ = ab()
    assert code == 1 and "The run is void." in text and not (tmp_path / "ab.json").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [(signal.SIG_IGN, signal.SIG_IGN), (signal.SIG_DFL, signal.default_int_handler)],
)
def test_a_hang_up_interrupts_unless_nohup_ignores_it(tmp_path, before, after):
    options.add_arguments(parser := argparse.ArgumentParser())
    own = {number: signal.signal(number, before) for number in (signal.SIGHUP, signal.SIGTERM)}
    try:
        options.prepare(parser.parse_args(["--out", str(tmp_path)]))
        assert signal.getsignal(signal.SIGHUP) == after
    finally:
        for number, handler in own.items():
            signal.signal(number, handler)


def test_earlier_results_are_never_overwritten(ab):
    ab()
    assert "holds earlier results" in ab()[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["http://127.0.0.1:1", "latest"], "of one kind"),
        (["off", "tau 0.3", "--rounds", "1"], "--rounds must be from 2 to 1000"),
        (["off", "tau 0.3", "--requests", "2"], "at least the highest --concurrency"),
        (["off", "tau 0.3", "--rate", "nan"], "--rate must be from 0.01 to 1000"),
        (["off", "tau 0.3"], "No server is watching"),
    ],
)
def test_bad_arguments_are_named(words, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    assert main(["ab", *words]) == 1 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("said", "codes"),
    [(verdict.FASTER, [0, 0]), (verdict.NO_DIFFERENCE, [0, 3]), (verdict.MIXED, [3, 3])],
)
def test_the_exit_code_gates_on_the_verdict(said, codes):
    results = {"failed": [0, 0], "outputs_agree": True, "verdict": said}
    assert [command.exit_code(results, strict) for strict in (False, True)] == codes
