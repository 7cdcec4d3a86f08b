"""The HTTP routes of the OpenAI API, and vLLM's additions to them."""

from contextlib import aclosing
from functools import partial

from fastapi import FastAPI, Response
from starlette.datastructures import Headers

from kvferry.deployments.gateway import Gateway
from kvferry.deployments.offloading import offloaded
from kvferry.deployments.processing.request import Prompt
from kvferry.deployments.protocols.http import json_response, large_json_response, post
from kvferry.deployments.protocols.openai.schema import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    GenerationBody,
    TokenizeBody,
)
from kvferry.deployments.protocols.openai.streaming import EventStream, resumable_events
from kvferry.deployments.protocols.openai.writers import ChoiceWriter, Json, choice_writer, writer_for
from kvferry.deployments.protocols.resumable import open_stream
from kvferry.deployments.protocols.resumable_response import ResumableResponse
from kvferry.engine.errors import InvalidRequest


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

    async def generate(route: str, body: CompletionBody | ChatBody, headers: Headers) -> Response:
        last_event_id = headers.get("last-event-id", "")
        if not body.resumable:
            if last_event_id:
                message = (
                    "Last-Event-ID is only for a resumable stream. Set resumable to true, or leave the header out."
                )
                raise InvalidRequest(message, "resumable")
            return await answer(body)
        if not body.stream:
            raise InvalidRequest(
                "Only a stream can be resumed. Set stream to true, or leave out resumable.", "resumable"
            )
        read_request = partial(offloaded, body.size, partial(body.request, model))
        stream = await open_stream(gateway, route, last_event_id, read_request)
        writer = choice_writer(body, stream.head.reply, stream.head.created)
        return ResumableResponse(resumable_events(stream, writer, body.stream_options), stream.entries)

    @post(app, "/v1/completions", CompletionBody, headers=True)
    async def completions(body: CompletionBody, headers: Headers) -> Response:
        """Continue each prompt."""
        return await generate("completions", body, headers)

    @post(app, "/v1/chat/completions", ChatBody, headers=True)
    async def chat_completions(body: ChatBody, headers: Headers) -> Response:
        """Reply to a conversation."""
        return await generate("chat", body, headers)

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
