"""A client of an API server whose engine recites what the test gives it."""

import json
import re

import httpx

from scripts.lib.scripted_server import scripted_app

# What differs between two equal responses.
_IDS = re.compile(
    r'"(id|item_id|call_id|request_id|signature|created|created_at|completed_at)": ?("[^"]*"|\d+)'
)


class Scripted:
    def __init__(self, runner, flags, variables):
        self.run, self.app = runner.run, runner.run(scripted_app(flags, variables))
        self.engine = self.app.state.engine_client
        self.core, self.tokenizer = self.engine.engine_core, self.engine.renderer.tokenizer
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(self.app))

    def tokens(self, text):
        return [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]

    def post(self, path, body, steps):
        """Returns the events of a stream, or a list of the one response."""
        self.core.steps = steps
        response = self.run(self.client.post(f"http://server{path}", json=body))
        assert response.status_code == 200, response.text
        text = _IDS.sub(r'"\1": 0', response.text)
        return [*map(json.loads, re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE))]
