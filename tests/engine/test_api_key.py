"""The API key, on the app that vLLM builds from the command of `graft serve`. No engine runs."""

import re

import pytest
from starlette.testclient import TestClient, WebSocketDenialResponse
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from graft.launch.serve import build_command
from graft.settings import Settings

OPEN = {"/health", "/ping", "/version", "/metrics"}
KEY = {"Authorization": "Bearer k"}


class Gateway:
    """A user's middleware, which takes the key from another header and has a path of its own."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if key := dict(scope["headers"]).get(b"x-api-key"):
            scope["headers"].append((b"authorization", b"Bearer " + key))
        scope["path"] = {"/alive": "/version"}.get(scope["path"], scope["path"])
        await self.app(scope, receive, send)


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    return parser


@pytest.fixture
def client(parser, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def connect(*flags):
        command = build_command("m", Settings(), list(flags), emulate=False)
        tasks = ("generate", "transcription", "realtime")
        app = build_app(parser.parse_args(command.arguments), tasks)
        app.state.engine_client, app.state.server_load_metrics = None, 0
        return TestClient(app, raise_server_exceptions=False)

    return connect


def test_of_all_vllms_routes_four_answer_without_the_key(client, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    server = client("--api-key", "k", "--root-path", "/llm")
    listed = server.get("/openapi.json", headers=KEY).json()["paths"]
    routes = [(verb, re.sub("{.*?}", "x", path)) for path in listed for verb in listed[path]]
    others = ("/docs", "/redoc", "/openapi.json", "/metrics", "/metrics/x", "/healthy", "/")
    routes += [(verb, path) for path in others for verb in ("get", "options")]
    assert {"/invocations", "/tokenize", "/collective_rpc"} <= listed.keys()
    for prefix, headers in (("", {}), ("/llm", {"Authorization": "Bearer wrong"})):
        assert {
            path
            for verb, path in routes
            if server.request(verb, prefix + path, headers=headers).status_code != 401
        } == OPEN
        assert {server.get(prefix + path).status_code for path in OPEN} == {200}
        assert server.get(f"{prefix}/docs", headers=KEY).status_code == 200


@pytest.mark.parametrize(
    ("variable", "flags", "accepted"),
    [
        ("k", [], {"k"}),
        ("k", ["--api-key", "l", "m"], {"l", "m"}),
        ("k", ["--api-key", ""], {"k"}),
        ("", ["--config", "my.yaml"], {"l"}),
        ("", ["--api-key", ""], {"", "k", "l", "m"}),
    ],
)
def test_the_keys_are_vllms(client, monkeypatch, tmp_path, variable, flags, accepted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text("api_key: l")
    monkeypatch.setenv("VLLM_API_KEY", variable)
    server = client(*flags)
    assert accepted == {
        key
        for key in ("", "k", "l", "m")
        if server.get("/load", headers={"Authorization": f"Bearer {key}"}).status_code == 200
    }


def test_a_websocket_needs_the_key(client):
    server = client("--api-key", "k")

    async def greet(socket):
        await socket.accept()
        await socket.send_text("hello")

    server.app.router.add_websocket_route("/socket", greet)
    for path in ("/socket", "/v1/realtime", "/metrics"):
        with pytest.raises(WebSocketDenialResponse) as refusal, server.websocket_connect(path):
            pass
        assert refusal.value.status_code == 401
    with server.websocket_connect("/socket", headers=dict(KEY)) as socket:
        assert socket.receive_text() == "hello"


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_users_middleware_and_cors_come_before_the_key(client, tmp_path, is_saved):
    (config := tmp_path / "my.yaml").write_text(f"middleware: {__name__}.Gateway")
    flags = ["--config", str(config)] if is_saved else ["--middleware", f"{__name__}.Gateway"]
    server = client("--api-key", "k", "--allowed-origins", '["*"]', *flags)
    assert server.get("/load").status_code == 401
    assert server.get("/load", headers={"X-Api-Key": "k"}).status_code == 200
    assert server.get("/alive").status_code == 200
    preflight = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    for path in ("/tokenize", "/v1/chat/completions"):
        assert server.options(path, headers=preflight).headers["access-control-allow-origin"] == "*"
