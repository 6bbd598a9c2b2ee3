"""vLLM's real API server and AsyncLLM, in front of an engine core that recites given tokens."""

import asyncio
import os
from collections import deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from fastapi import FastAPI
from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.parser.parser_manager import ParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient


class ScriptedCore:
    """Every request gets `steps`, cut off at its max_tokens. The last token is a stop token."""

    def __init__(self) -> None:
        self.steps: Sequence[list[int]] = []
        # Loop iterations between two steps. With none, vLLM merges the steps for a reader.
        self.pause = 10
        self.requests: list[EngineCoreRequest] = []
        self.running: dict[str, deque[EngineCoreOutput]] = {}
        self.has_work = asyncio.Event()
        self.resources = SimpleNamespace(engine_dead=False)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self.requests.append(request)
        room, outputs = request.sampling_params.max_tokens, deque[EngineCoreOutput]()
        for step in self.steps:
            if room > 0:
                outputs.append(EngineCoreOutput(request.request_id, step[:room]))
            room -= len(step)
        outputs[-1].finish_reason = FinishReason.LENGTH if room < 0 else FinishReason.STOP
        self.running[request.request_id] = outputs
        self.has_work.set()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for name in request_ids:
            self.running.pop(name, None)

    async def get_output_async(self) -> EngineCoreOutputs:
        for _ in range(self.pause):
            await asyncio.sleep(0)
        while not self.running:
            self.has_work.clear()
            await self.has_work.wait()
        outputs = [each.popleft() for each in self.running.values()]
        self.running = {name: each for name, each in self.running.items() if each}
        return EngineCoreOutputs(outputs=outputs)

    def shutdown(self, timeout: float | None = None) -> None:
        self.running.clear()


async def scripted_app(flags: list[str], variables: Mapping[str, str]) -> FastAPI:
    """`flags` are those of `vllm serve`. The core is `app.state.engine_client.engine_core`."""
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([*flags, "--disable-log-stats"])
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=ScriptedCore()),
    ):
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
        app = build_app(args, ("generate",), engine.model_config)
        await init_app_state(engine, app.state, args, ("generate",))
    return app


def use_parsers(app: FastAPI, tool: str | None = None, reasoning: str | None = None) -> None:
    """Give a running app the parsers that --tool-call-parser and --reasoning-parser would."""
    state: Any = app.state
    parser = ParserManager.get_parser(tool, reasoning, enable_auto_tools=True)
    state.openai_serving_responses.parser = parser
    chats = (state.openai_serving_chat, state.anthropic_serving_messages)
    for chat in filter(None, (*chats, state.cohere_serving_chat_v2)):
        chat.parser_cls = parser
