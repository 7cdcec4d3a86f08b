"""An ingress's use of the response store: what it keeps of a response, and what it makes of that later."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel
from ray.exceptions import RayError

from kvferry.cluster.config import LimitSettings
from kvferry.cluster.response_store import Progress, ResponseStore, ResponseStoreClient, State, Stored
from kvferry.deployments.protocols.bodies import Json, check_size, parse, read_json
from kvferry.deployments.protocols.responses.items import AnyItem, Items, Reference
from kvferry.deployments.protocols.responses.schema import InputTokensBody
from kvferry.deployments.protocols.responses.writer import response_id_of
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.errors import InvalidRequest

logger = logging.getLogger(__name__)


class History(BaseModel):
    items: Items


class Storage:
    """JSON is read and written in threads, since a conversation may be megabytes long."""

    def __init__(self, store: ResponseStoreClient, limits: LimitSettings) -> None:
        self._store, self._limits = store, limits

    async def save(self, response: Json, items: Sequence[AnyItem]) -> bool:
        """Of a response that has ended. False if it isn't kept."""
        if not self._limits.response_store_size:
            return False
        name = response["id"]
        stored = await asyncio.to_thread(lambda: Stored("ended", encode(response), listed(name, items)))
        return await self.put(name, stored)

    async def put(self, name: str, stored: Stored) -> bool:
        return stored.size <= self._limits.response_store_size and await self._call(ResponseStore.put, name, stored)

    async def finish(self, name: str, stored: Stored) -> Stored:
        return Stored(*await self._call(ResponseStore.finish, name, stored))

    async def renew(self, progress: dict[str, Progress]) -> dict[str, State | None]:
        return dict(await self._call(ResponseStore.renew, progress))

    async def input_items(self, name: str) -> list[Json]:
        return list(await asyncio.to_thread(json.loads, (await self.get(name, whole=True)).items))

    async def cancel(self, name: str) -> Json:
        if (stored := await self._call(ResponseStore.cancel, name)) is None:
            raise self._missing(f"response '{name[:100]}'", "response_id", "response_not_found")
        return await asyncio.to_thread(response_of, stored)

    async def delete(self, name: str) -> None:
        if not await self._call(ResponseStore.delete, name):
            raise self._missing(f"response '{name[:100]}'", "response_id", "response_not_found")

    async def whole_input(self, body: InputTokensBody) -> list[AnyItem]:
        """The previous response's input and output, and then this input with its references looked up."""
        earlier = await self._conversation_of(body.previous_response_id) if body.previous_response_id else []
        references = [item.id for item in body.input if isinstance(item, Reference)]
        found = iter(await self._look_up(references) if references else ())
        return earlier + [next(found) if isinstance(item, Reference) else item for item in body.input]

    async def _conversation_of(self, name: str) -> list[AnyItem]:
        field = "previous_response_id"
        stored = await self.get(name, True, field, "previous_response_not_found")
        if stored.state in ("running", "lost"):
            raise InvalidRequest(f"The response '{name}' is still in progress. Wait for it, or cancel it.", field)

        def read() -> list[AnyItem]:
            # A chain of small requests may not build up what one request would be refused for.
            items = read_json(stored.items, self._limits) + json.loads(stored.response)["output"]
            return parse(History, {"items": items}).items

        return await asyncio.to_thread(read)

    async def _look_up(self, references: list[str]) -> list[AnyItem]:
        known: dict[str, Json] = {}
        items = []
        for reference in references:
            if reference not in known:
                stored = await self._call(ResponseStore.get, response_id_of(reference), False)
                output = (await asyncio.to_thread(response_of, stored))["output"] if stored else []
                known |= {item["id"]: item for item in output}
            if reference not in known:
                raise self._missing(f"output item '{reference[:100]}'", "input", "item_not_found")
            items.append(known[reference])

        def read() -> list[AnyItem]:
            size = 0
            for item in items:  # a short reference may stand for a long item, and be repeated
                size += len(encode(item))
                check_size(size, self._limits)
            return parse(History, {"items": items}).items

        return await asyncio.to_thread(read)

    async def get(self, name: str, whole: bool, param: str = "response_id", code: str = "response_not_found") -> Stored:
        stored: Stored | None = await self._call(ResponseStore.get, name, whole)
        if stored is None:
            raise self._missing(f"response '{name[:100]}'", param, code)
        return stored

    def _missing(self, what: str, param: str, code: str) -> InvalidRequest:
        return InvalidRequest(
            f"There is no {what}. It was never stored, or has been deleted, has expired or has made room for others. "
            "Send the whole conversation in input, or raise limits.response_store_s or limits.response_store_size.",
            param,
            code,
        )

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await self._store.call(method, *arguments)
        except (RayError, TimeoutError) as error:
            logger.warning("The response store doesn't answer: %r", error)
            raise Unavailable(
                "The response store doesn't answer. Try again shortly.", 503, "store_unavailable"
            ) from None


def encode(content: Any) -> bytes:
    # Not as ASCII, in which other scripts take twice the room. An id or a tool may hold a lone surrogate.
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def listed(response_id: str, items: Sequence[AnyItem]) -> bytes:
    name = response_id.removeprefix("resp_")
    return encode([{"id": f"in_{name}_{number}"} | item.listed() for number, item in enumerate(items)])


def response_of(stored: Stored) -> Json:
    return dict(json.loads(stored.response)) | ({"status": "cancelled"} if stored.state == "cancelled" else {})
