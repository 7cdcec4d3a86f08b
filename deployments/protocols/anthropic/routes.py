"""The HTTP routes of the Messages API."""

import asyncio
from contextlib import aclosing

from fastapi import FastAPI, Response

from kvferry.deployments.gateway import Gateway
from kvferry.deployments.protocols.anthropic.schema import CountTokensBody, MessagesBody
from kvferry.deployments.protocols.anthropic.writer import MessageWriter, error_body
from kvferry.deployments.protocols.http import errors_under, json_response, post
from kvferry.deployments.protocols.named_events import NamedEvents, NamedEventStream
from kvferry.deployments.refusals import Refusal


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    errors_under(app, "/v1/messages", error_body)

    @post(app, "/v1/messages", MessagesBody)
    async def messages(body: MessagesBody) -> Response:
        """Reply to a conversation, as Anthropic's API does."""
        reply, batches = await gateway.generate(await asyncio.to_thread(body.request))
        writer = MessageWriter(body, reply)

        async def events() -> NamedEvents:
            try:
                async for batch in batches:
                    yield [each for event in batch for each in writer.write(reply.read(event))]
            except Exception as error:  # the status has been sent
                yield [error_body(Refusal.of(error))]

        if body.stream:
            return NamedEventStream(events(), writer.ping, batches)
        async with aclosing(batches):
            async for batch in batches:
                for event in batch:
                    writer.write(reply.read(event))
        return json_response(writer.message())

    @post(app, "/v1/messages/count_tokens", CountTokensBody)
    async def count_tokens(body: CountTokensBody) -> Response:
        """The length of a conversation's prompt, with its tools."""
        conversation = await asyncio.to_thread(body.conversation)
        return json_response({"input_tokens": len(await gateway.tokenize(body.model, conversation, False))})
