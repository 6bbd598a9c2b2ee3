"""This server answers the four endpoints in vLLM's formats, with four tokens in three steps."""

import contextlib
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STEPS = [[1], [2, 3], [4]]
TOKEN = {"token": "x", "logprob": 0, "top_logprobs": [{"token": "x", "logprob": 0}]}


def message_events(text="x", stop_reason="tool_use"):
    def delta(**fields):
        return {"type": "content_block_delta", "delta": fields}

    call = {"type": "tool_use", "id": uuid.uuid4().hex, "name": "f", "input": {}}
    yield {"type": "message_start", "message": {"usage": {"output_tokens": 0}}}
    yield delta(type="thinking_delta", thinking=text)
    yield delta(type="signature_delta", signature=uuid.uuid4().hex)
    yield {"type": "content_block_start", "content_block": call}
    yield delta(type="input_json_delta", partial_json="{")
    end = {"delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 4}}
    yield {"type": "message_delta"} | end
    yield {"type": "message_stop"}


def events(path, body):
    if path == "/v1/messages":
        yield from message_events()
        return
    if path == "/v1/responses":
        yield {"type": "response.created", "response": {"error": None, "usage": None}}
        yield from [{"type": "response.function_call_arguments.delta", "delta": "{"}] * len(STEPS)
        yield {"type": "response.incomplete", "response": {"usage": {"output_tokens": 4}}}
        return
    choices = range(body.get("n") or 1)
    yield {
        "choices": [{"index": n, "delta": {"role": "assistant", "content": ""}} for n in choices]
    }
    for ids in STEPS:
        for n in choices:
            end = "tool_calls" if ids == STEPS[-1] else None
            choice = {"index": n, "delta": {}, "token_ids": ids, "finish_reason": end}
            if body.get("include_reasoning") is False:
                choice |= {"delta": {"content": "x"}, "token_ids": None}
            yield {"choices": [choice]}
    yield {"choices": [], "usage": {"completion_tokens": 4 * len(choices)}}


def answer(path):
    if path == "/v1/responses":
        call = {"type": "function_call", "name": "f", "arguments": "{}"}
        return {"output": [{"content": [{"text": "x", "logprobs": [TOKEN]}]}, call]}
    logprobs = {"content": [TOKEN]} if "chat" in path else {"tokens": ["x"], "top_logprobs": [{}]}
    return {
        "choices": [{"token_ids": [1], "logprobs": logprobs}],
        "usage": {"completion_tokens": 4},
    }


@contextlib.contextmanager
def fake_server(before_answer=lambda: None, events=events, heard=None):
    """Yield the server's URL, and a list of each request's path and body.

    `heard` is a list that gets each request's path, with its query, and its Authorization header.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *words): ...

        def parse_request(self):
            is_sound = super().parse_request()
            if heard is not None:
                heard.append((self.path, self.headers["Authorization"]))
            self.path = self.path.partition("?")[0]
            return is_sound

        def reply(self, code, text):
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(200 if "models" in self.path else 404, '{"data": [{"id": "first"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.path, body))
            before_answer()
            if body.get("model") == "unknown":
                self.reply(404, "The model `unknown` does not exist.")
            elif "reject" in body:  # as vLLM's validation does, it quotes the input
                self.reply(body["reject"], json.dumps({"error": {"message": str(body)}}))
            elif body.get("stream"):
                lines = (f"data: {json.dumps(each)}\n\n" for each in events(self.path, body))
                self.reply(200, "".join(lines))
            else:
                self.reply(200, json.dumps(answer(self.path)))

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
