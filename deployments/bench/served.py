"""The benchmark's view of an OpenAI-compatible server."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from kvferry.deployments.bench.workloads import BenchError, Completion, each_output

# No limit on a whole request: on a slow machine it may wait long behind the others.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)

_REMEDIES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "If token ids are out of range, lower --vocab-size; if too many, choose other --workloads.",
    HTTPStatus.UNAUTHORIZED: "Pass the server's key with --api-key.",
    HTTPStatus.FORBIDDEN: "Pass the server's key with --api-key.",
    HTTPStatus.NOT_FOUND: "Check --url, and leave MODEL out to use the server's first model.",
    HTTPStatus.SERVICE_UNAVAILABLE: "Wait until the server is ready, then run again.",
}


class Streamed(NamedTuple):
    """Times are seconds since the request was sent."""

    raw: bytes
    deliveries_s: list[float]
    finished_s: float

    @property
    def first_token_s(self) -> float:
        return self.deliveries_s[0] if self.deliveries_s else self.finished_s


class ServedTarget:
    """Streams completions from the server at `url`, with or without `/v1`. The default model is its first."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.model = model or asyncio.run(self._first_model())

    def generate(
        self, prompts: list[list[int]], output_tokens: int | list[int], rate: float = math.inf, **sampling: Any
    ) -> list[Completion]:
        common = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}} | sampling
        pairs = zip(prompts, each_output(output_tokens, len(prompts)), strict=True)
        bodies = [common | {"prompt": prompt, "max_tokens": tokens} for prompt, tokens in pairs]
        streams = asyncio.run(self._stream_all("/v1/completions", bodies, b'"text"', rate))
        return [
            Completion.delivered(_tokens_in_usage(each.raw), each.deliveries_s or [each.finished_s]) for each in streams
        ]

    async def _first_model(self) -> str:
        async with self._session() as session, session.get(f"{self._url}/v1/models") as response:
            await _check_status(response)
            try:
                return str(json.loads(await response.read())["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise BenchError(f"{response.url} lists no model. Check --url, or name the MODEL.") from None

    def stream_all(self, path: str, bodies: list[dict[str, Any]], token_mark: bytes) -> list[Streamed]:
        """Post them all at once. A stream's first token has come when it holds `token_mark`."""
        return asyncio.run(self._stream_all(path, bodies, token_mark))

    async def _stream_all(
        self, path: str, bodies: list[dict[str, Any]], token_mark: bytes, rate: float = math.inf
    ) -> list[Streamed]:
        async with self._session() as session:
            streams = [
                asyncio.create_task(self._stream(session, path, body, token_mark, number / rate))
                for number, body in enumerate(bodies)
            ]
            try:
                return await asyncio.gather(*streams)
            finally:  # after one failure, don't leave the others on a closed session
                for stream in streams:
                    stream.cancel()
                await asyncio.gather(*streams, return_exceptions=True)

    async def _stream(
        self, session: aiohttp.ClientSession, path: str, body: dict[str, Any], token_mark: bytes, delay_s: float
    ) -> Streamed:
        raw, deliveries_s = bytearray(), []
        await asyncio.sleep(delay_s)
        sent = time.perf_counter()
        async with session.post(self._url + path, json=body | {"model": self.model, "stream": True}) as response:
            await _check_status(response)
            # The client shares cores with the server, so it only gathers bytes until the stream ends.
            async for chunk in response.content.iter_any():
                raw += chunk
                if raw.find(token_mark, max(0, len(raw) - len(chunk) - len(token_mark) + 1)) >= 0:
                    deliveries_s.append(time.perf_counter() - sent)
        return Streamed(bytes(raw), deliveries_s, time.perf_counter() - sent)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        """A session whose network failures are `BenchError`s."""
        connector = aiohttp.TCPConnector(limit=0)  # by default, requests past the hundredth would wait in the client
        try:
            async with aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=_TIMEOUT) as session:
                yield session
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise BenchError(f"{self._url} is no HTTP address. Give --url as http://HOST:PORT.") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise BenchError(
                f"No server answers at {self._url} ({error}). Start one with `kvferry serve MODEL`, or correct --url."
            ) from error
        except aiohttp.ClientError as error:
            raise BenchError(f"The server at {self._url} broke off ({error}). See its log.") from error


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != HTTPStatus.OK:
        said = (await response.text(errors="replace")).strip()[:500]
        remedy = _REMEDIES.get(response.status, "See the server's log.")
        raise BenchError(f"{response.url} answered {response.status}: {said}\n{remedy}")


def _tokens_in_usage(stream: bytes) -> int:
    """The count that the server reports. Usage comes last, so reading backwards parses one or two events."""
    for line in reversed(stream.splitlines()):
        if not line.startswith(b"data:"):
            continue
        try:
            event = json.loads(line.removeprefix(b"data:"))
            if error := event.get("error"):
                raise BenchError(f"The server failed in mid-stream: {error}. See its log.")
            return int(event["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # [DONE], or an event without usage
    raise BenchError(
        "A stream ended without usage, so its tokens can't be counted. "
        "The server must support `stream` and `stream_options.include_usage` on /v1/completions."
    )
