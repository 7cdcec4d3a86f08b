"""A direct line to one process, for block bytes and for orders that must reach a draining replica.

Serve's handles can do neither: their messages are pickled and copied several times, and a draining replica has left
their routers. An address is `host:port:secret`. The secret is random, and travels only inside Ray.
"""

import asyncio
import contextlib
import hmac
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

Reply = tuple[Any, Sequence[bytes]]  # a JSON value, and raw parts
Handler = Callable[..., Awaitable[Reply]]

SECRET_BYTES = 32
LINE_LIMIT = 32 << 20
GREETING_SECONDS = 10

logger = logging.getLogger(__name__)


class RpcError(ConnectionError):
    """The other process is gone, too slow, or couldn't do it."""


class RpcServer:
    def __init__(self, handlers: Mapping[type, Handler]) -> None:
        """A call is a named tuple, and the handler for its class takes its fields."""
        self._handlers = {kind.__name__: handler for kind, handler in handlers.items()}
        self._secret = secrets.token_hex(SECRET_BYTES // 2)
        self.address = ""

    async def open(self, host: str) -> None:
        self._server = await asyncio.start_server(self._answer, host, 0, limit=LINE_LIMIT, backlog=1024)
        self.address = f"{host}:{self._server.sockets[0].getsockname()[1]}:{self._secret}"

    def close(self) -> None:
        self._server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(GREETING_SECONDS):
                if not hmac.compare_digest(await reader.readexactly(SECRET_BYTES), self._secret.encode()):
                    return
                name, arguments = json.loads(await reader.readline())
            try:
                result, parts = await self._handlers[name](**arguments)
                head: dict[str, Any] = {"result": result, "sizes": [len(part) for part in parts]}
            except Exception as error:
                logger.exception("Couldn't answer a call of %s.", name)
                head, parts = {"error": repr(error)}, ()
            writer.write(json.dumps(head).encode() + b"\n")
            for part in parts:
                writer.write(part)
                await writer.drain()


async def call(address: str, message: NamedTuple, seconds: float) -> Reply:
    (host, port, secret), name = address.rsplit(":", 2), type(message).__name__
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection(host, int(port), limit=LINE_LIMIT)
            with contextlib.closing(writer):
                writer.write(secret.encode() + json.dumps([name, message._asdict()]).encode() + b"\n")
                head = json.loads(await reader.readuntil())
                parts = [await reader.readexactly(size) for size in head.get("sizes", ())]
    except (OSError, EOFError) as error:
        raise RpcError(f"{name} at {host}:{port} failed: {error!r}") from error
    if "error" in head:
        raise RpcError(f"{name} at {host}:{port} failed: {head['error']}")
    return head["result"], parts


async def tell(address: str, message: NamedTuple) -> None:
    """For an order that needs no answer, and is moot if the process is gone."""
    with contextlib.suppress(RpcError):
        await call(address, message, 30)
