"""The HTTP routes."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic.json_schema import models_json_schema
from starlette.types import Receive, Scope, Send

from kvferry.deployments.dispatcher import Events
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.monitoring.routes import add_monitoring
from kvferry.deployments.openai.api import Job
from kvferry.deployments.openai.bodies import B, check_size, parse, read_json
from kvferry.deployments.openai.errors import handle_errors, json_response, require_key
from kvferry.deployments.openai.replies import ChoiceReply, Json
from kvferry.deployments.openai.schema import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    GenerationBody,
    StreamOptions,
    TokenizeBody,
)
from kvferry.deployments.refusals import describe
from kvferry.engine.errors import InvalidRequest

BODIES = (CompletionBody, ChatBody, EmbeddingBody, TokenizeBody, DetokenizeBody)


class EventStream(StreamingResponse):
    def __init__(self, batches: Events, reply: ChoiceReply, options: StreamOptions) -> None:
        events = _server_events(batches, reply, options)
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches):  # here, since a client may hang up before the body is asked for
            await super().__call__(scope, receive, send)


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="kvferry", version=version("kvferry"), redoc_url=None)
    handle_errors(app)
    require_key(app, gateway.key, open_paths={"/health", "/status"})
    api, model = gateway.api, gateway.api.model
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "kvferry"}
    card |= {"max_model_len": model.limits.max_model_len}

    def post(path: str, kind: type[B]) -> Callable[[Callable[[B], Awaitable[Response]]], None]:
        """We read the body ourselves: FastAPI would parse it before any limit is applied."""

        def register(handler: Callable[[B], Awaitable[Response]]) -> None:
            async def route(request: Request) -> Response:
                return await handler(parse(kind, await _read(request, gateway)))

            content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
            extra = {"requestBody": {"required": True, "content": content}}
            app.post(path, name=handler.__name__, description=handler.__doc__, openapi_extra=extra)(route)

        return register

    async def answer(body: Body, job: Job) -> Response:
        batches = await gateway.dispatcher.start(job.requests)
        if isinstance(body, GenerationBody) and body.stream:
            assert isinstance(job.reply, ChoiceReply)
            return EventStream(batches, job.reply, body.stream_options)
        async with aclosing(batches):
            async for batch in batches:
                for event in batch:
                    job.reply.collect(event)
        return json_response(job.reply.whole())

    @post("/v1/completions", CompletionBody)
    async def completions(body: CompletionBody) -> Response:
        """Continue each prompt."""
        return await answer(body, await api.completion(body))

    @post("/v1/chat/completions", ChatBody)
    async def chat_completions(body: ChatBody) -> Response:
        """Reply to a conversation."""
        return await answer(body, await api.chat(body))

    @post("/v1/embeddings", EmbeddingBody)
    async def embeddings(body: EmbeddingBody) -> Response:
        """A unit vector for each input, pooled from the model's last hidden states."""
        return await answer(body, await api.embedding(body))

    @post("/tokenize", TokenizeBody)
    async def tokenize(body: TokenizeBody) -> Response:
        """The token ids of a text or a conversation."""
        ids = await api.tokenize(body)
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": model.limits.max_model_len})

    @post("/detokenize", DetokenizeBody)
    async def detokenize(body: DetokenizeBody) -> Response:
        """The text of token ids."""
        return json_response({"prompt": await api.detokenize(body)})

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        api.check_model(Body(model=name))
        return card

    @app.get("/version")
    async def get_version() -> Json:
        return {"version": app.version}

    add_monitoring(app, gateway)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


async def _read(request: Request, gateway: Gateway) -> Any:
    limits, raw = gateway.api.model.settings.limits, bytearray()
    # A web page may post these types to any address without asking.
    if (
        request.headers.get("content-type", "")
        .lower()
        .startswith(("application/x-www-form", "multipart/", "text/plain"))
    ):
        raise InvalidRequest("The body must be JSON. Send it with Content-Type: application/json.", code="invalid_json")
    check_size(int(request.headers.get("content-length", 0)), limits)
    async for part in request.stream():
        raw += part
        check_size(len(raw), limits)
    return read_json(bytes(raw), limits)


async def _server_events(batches: Events, reply: ChoiceReply, options: StreamOptions) -> AsyncIterator[str]:
    """A server-sent event for each token, and one write for all that arrived together."""

    def line(data: Any) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    def chunk(piece: Json) -> str:
        usage = reply.usage() if options.continuous_usage_stats else None
        return line(reply.chunk([piece], usage=usage) if options.include_usage else reply.chunk([piece]))

    try:
        async for batch in batches:
            yield "".join(chunk(reply.piece(event)) for event in batch)
        ending = line(reply.chunk([], usage=reply.usage())) if options.include_usage else ""
    except Exception as error:  # the status has been sent
        ending = line(describe(error)[1])
    yield ending + "data: [DONE]\n\n"
