"""Call a running server over HTTP, and read its metrics."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from graft.client.address import Address, without_queries
from graft.control.quoting import QuotingError
from graft.errors import GraftError

_FAULTS = (aiohttp.ClientError, TimeoutError, ValueError, RecursionError)


@dataclass
class Metrics:
    samples: list[Sample]

    def __post_init__(self) -> None:
        # Prometheus's multiprocess mode cannot drop a series, so the server sets it to NaN.
        self.samples = [each for each in self.samples if not math.isnan(each.value)]

    def total(self, name: str) -> float:
        return sum(sample.value for sample in self.samples if sample.name == name)

    def increase(self, name: str, before: "Metrics") -> float:
        return self.total(name) - before.total(name)

    def by(self, name: str, label: str) -> dict[str, float]:
        return {each.labels[label]: each.value for each in self.samples if each.name == name}

    def labels(self, name: str) -> list[dict[str, str]]:
        return [each.labels for each in self.samples if each.name == name]

    def settings(self) -> dict[str, str]:
        return {each["name"]: each["value"] for each in self.labels("graft:setting")}

    def speed_up(self, before: "Metrics") -> float | None:
        """Return the server's own estimate since `before`, relative to no speculation."""
        own = self.increase("graft:step_seconds_total", before)
        return self.increase("graft:plain_step_seconds_total", before) / own if own else None

    def tokens_a_step(self, before: "Metrics") -> float | None:
        """Return the acceptance length since `before`, over all decode steps, drafted or not."""
        prefills = self.increase("vllm:time_to_first_token_seconds_count", before)
        decoded = self.increase("vllm:generation_tokens_total", before) - prefills
        accepted = self.increase("vllm:spec_decode_num_accepted_tokens_total", before)
        steps = max(self.increase("vllm:spec_decode_num_drafts_total", before), decoded - accepted)
        # Stock vLLM's accepted drafts include those past a request's end.
        return max(1, min(1 + accepted / steps, decoded / steps)) if steps else None


class Api:
    """This is the HTTP client for one server. Use it with `async with`."""

    def __init__(self, url: str, read_timeout: float = 600) -> None:
        self.address, self._read_timeout = Address.of(url), read_timeout

    async def __aenter__(self) -> "Api":
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self.address.headers(),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self._read_timeout),
            read_bufsize=8 << 20,  # a stream's first line holds all of the prompt's token ids
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.session.close()

    async def open(self, path: str, body: dict[str, Any] | None = None) -> aiohttp.ClientResponse:
        url, target = f"{self.address}{path}", self.address.target(path)
        try:
            response = await self.session.request("POST" if body else "GET", target, json=body)
            if response.ok:
                return response
            detail = without_queries((await response.text(errors="replace"))[:300])
        except _FAULTS as error:
            raise failure(f"No usable answer from {url}", error) from None
        # A server that rejects a request may quote its prompt.
        hint = " Set VLLM_API_KEY." if response.status == 401 else ""
        cause = f"{url} answered {response.status}"
        raise QuotingError(f"{cause}: {detail}{hint}", cause=f"{cause}.{hint}")

    async def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response = await self.open(path, body)
        try:
            return await response.json()
        except _FAULTS as error:
            raise failure(f"No usable answer from {self.address}{path}", error) from None

    async def model(self) -> str:
        """Return the first model that the server lists."""
        match listing := await self.json("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise GraftError(
            f"{self.address}/v1/models lists no model: {str(listing)[:200]}. "
            "Check the URL, or name the model with --model."
        )

    async def metrics(self) -> Metrics:
        try:
            families = text_string_to_metric_families(await (await self.open("/metrics")).text())
            return Metrics([sample for family in families for sample in family.samples])
        except _FAULTS as error:
            raise failure(f"No usable metrics from {self.address}", error) from None

    async def metrics_within(self, seconds: float) -> Metrics:
        try:
            return await asyncio.wait_for(self.metrics(), seconds)
        except TimeoutError:
            raise GraftError(f"No metrics from {self.address} within {seconds:g} s.") from None


def failure(what: str, error: Exception) -> QuotingError:
    """Wrap a client error. Its text may quote the server, and its repr holds the headers."""
    kind = type(error).__name__
    return QuotingError(f"{what}: {without_queries(str(error)) or kind}", cause=f"{what}: {kind}.")
