"""The HTTP routes of the Responses API."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from fastapi import FastAPI, Request, Response

from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.processing.request import Conversation
from kvferry.deployments.protocols.bodies import parse
from kvferry.deployments.protocols.http import json_response, post
from kvferry.deployments.protocols.named_events import NamedEvents, NamedEventStream
from kvferry.deployments.protocols.responses.background import BackgroundResponses, Replay
from kvferry.deployments.protocols.responses.items import AnyItem, without_oldest_turns
from kvferry.deployments.protocols.responses.schema import InputTokensBody, ItemsQuery, ResponseBody, RetrieveQuery
from kvferry.deployments.protocols.responses.storage import Storage
from kvferry.deployments.protocols.responses.writer import ResponseWriter
from kvferry.deployments.protocols.resumable_response import ResumableResponse
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.errors import InvalidRequest


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    storage = Storage(gateway.response_store, gateway.model.settings.limits)
    background = BackgroundResponses(storage, gateway.streams)

    async def keep(writer: ResponseWriter, items: Sequence[AnyItem]) -> None:
        """Before the client has the response, since it may go on from it at once, at any ingress."""
        is_kept = False
        with suppress(Unavailable):  # the reply is good all the same
            is_kept = bool(writer.response["store"]) and await storage.save(writer.response, items)
        writer.response = writer.response | {"store": is_kept}

    @post(app, "/v1/responses", ResponseBody)
    async def create_response(body: ResponseBody) -> Response:
        """Reply to a list of items, which may follow those of a stored response."""
        items = await storage.whole_input(body)
        conversation, toolbox = await asyncio.to_thread(body.conversation, items)
        echo = await asyncio.to_thread(body.echo)
        reply, batches = await _generate(gateway, body, conversation)
        if body.background:
            replay = await background.start(reply, batches, echo, toolbox, items)
            if body.stream:
                return _streamed(replay, None)
            await replay.entries.aclose()
            return json_response(replay.writer.response)
        writer = ResponseWriter(reply, echo, toolbox, int(time.time()))

        async def events() -> NamedEvents:
            async for each in writer.events(batches):
                yield each
            await keep(writer, items)
            yield [writer.last_event()]

        if body.stream:
            return NamedEventStream(events(), writer.in_progress, batches, numbered=True)
        async with aclosing(batches):
            async for batch in batches:
                for event in batch:
                    writer.write(reply.read(event))
        await keep(writer, items)
        return json_response(writer.response)

    @post(app, "/v1/responses/input_tokens", InputTokensBody)
    async def count_input_tokens(body: InputTokensBody) -> Response:
        """The length of a request's prompt, with its tools and before any truncation."""
        conversation, _ = await asyncio.to_thread(body.conversation, await storage.whole_input(body))
        ids = await gateway.tokenize(body.model, conversation, False)
        return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        """A stored response. With `stream`, the events of a background one that follow `starting_after`."""
        query = parse(RetrieveQuery, dict(request.query_params))
        if query.stream:
            return _streamed(await background.open(response_id), query.starting_after)
        return json_response(await background.retrieve(response_id))

    @app.get("/v1/responses/{response_id}/input_items")
    async def list_input_items(response_id: str, request: Request) -> Response:
        """The conversation that a stored response replied to, a page at a time: `after`, `limit` and `order`."""
        query = parse(ItemsQuery, dict(request.query_params))
        return json_response(await asyncio.to_thread(query.page, await storage.input_items(response_id)))

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        """Stop a background response. One that has ended stays as it is."""
        response = await storage.cancel(response_id)
        if not response["background"]:
            message = "Only a background response can be cancelled. To stop another, close its connection."
            raise InvalidRequest(message, "response_id")
        return json_response(response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        """Forget a stored response, and stop it if it is running."""
        await background.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _streamed(replay: Replay, starting_after: int | None) -> Response:
    return ResumableResponse(replay.chunks(-1 if starting_after is None else starting_after), replay.entries)


async def _generate(gateway: Gateway, body: ResponseBody, conversation: Conversation) -> tuple[Reply, Events]:
    while True:
        try:
            return await gateway.generate(body.request(conversation))
        except InvalidRequest as error:
            may_drop = body.truncation == "auto" and error.code == "context_length_exceeded"
            if not (may_drop and (fewer := await asyncio.to_thread(without_oldest_turns, conversation.messages))):
                raise
            conversation = replace(conversation, messages=fewer)
