"""The HTTP routes of the OpenAI API, and vLLM's additions to them."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.offloading import offloaded
from kvferry.deployments.processing.request import Prompt
from kvferry.deployments.protocols.bodies import error_body
from kvferry.deployments.protocols.http import json_response, large_json_response, post
from kvferry.deployments.protocols.openai.schema import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    GenerationBody,
    StreamOptions,
    TokenizeBody,
)
from kvferry.deployments.protocols.openai.writers import ChoiceWriter, Json, writer_for
from kvferry.deployments.refusals import Refusal


class EventStream(StreamingResponse):
    def __init__(self, batches: Events, writer: ChoiceWriter, options: StreamOptions) -> None:
        events = _server_events(batches, writer, options)
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches):  # here, since a client may hang up before the body is asked for
            await super().__call__(scope, receive, send)


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    model = gateway.model

    async def answer(body: CompletionBody | ChatBody | EmbeddingBody) -> Response:
        reply, batches = await gateway.generate(await offloaded(body.size, partial(body.request, model)))
        writer = writer_for(body, reply)
        if isinstance(body, GenerationBody) and body.stream:
            assert isinstance(writer, ChoiceWriter)
            return EventStream(batches, writer, body.stream_options)
        async with aclosing(batches):
            async for batch in batches:
                for event in batch:
                    writer.collect(reply.read(event))
        return await large_json_response(writer.whole)

    @post(app, "/v1/completions", CompletionBody)
    async def completions(body: CompletionBody) -> Response:
        """Continue each prompt."""
        return await answer(body)

    @post(app, "/v1/chat/completions", ChatBody)
    async def chat_completions(body: ChatBody) -> Response:
        """Reply to a conversation."""
        return await answer(body)

    @post(app, "/v1/embeddings", EmbeddingBody)
    async def embeddings(body: EmbeddingBody) -> Response:
        """A vector for each input, pooled from the model's last hidden states."""
        return await answer(body)

    @post(app, "/tokenize", TokenizeBody)
    async def tokenize(body: TokenizeBody) -> Response:
        """The token ids of a text or a conversation."""
        prompt: Prompt = body.prompt or ""
        if body.messages is not None:
            prompt = await offloaded(body.size, partial(body.conversation, body.messages))
        ids = await gateway.tokenize(body.model, prompt, body.add_special_tokens)
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": model.limits.max_model_len})

    @post(app, "/detokenize", DetokenizeBody)
    async def detokenize(body: DetokenizeBody) -> Response:
        """The text of token ids."""
        return json_response({"prompt": await gateway.detokenize(body.model, body.tokens)})

    @app.get("/version")
    async def get_version() -> Json:
        return {"version": app.version}


async def _server_events(batches: Events, writer: ChoiceWriter, options: StreamOptions) -> AsyncIterator[str]:
    """A server-sent event for each token, and one write for all that arrived together."""

    def line(data: Any) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    def chunk(piece: Json) -> str:
        usage = writer.usage() if options.continuous_usage_stats else None
        return line(writer.chunk([piece], usage=usage) if options.include_usage else writer.chunk([piece]))

    try:
        async for batch in batches:
            yield "".join(chunk(writer.piece(writer.reply.read(event))) for event in batch)
        ending = line(writer.chunk([], usage=writer.usage())) if options.include_usage else ""
    except Exception as error:  # the status has been sent
        ending = line(error_body(Refusal.of(error)))
    yield ending + "data: [DONE]\n\n"
