"""The HTTP routes."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

from kvferry.deployments.gateway import Gateway
from kvferry.deployments.openai.errors import describe, handle_errors, json_response
from kvferry.deployments.openai.replies import ChatReply, CompletionReply, Echo, Json, Reply
from kvferry.deployments.openai.schema import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    StreamOptions,
    TokenizeBody,
)
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import Request


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="kvferry", version=version("kvferry"), redoc_url=None, strict_content_type=False)
    handle_errors(app)
    model = gateway.model_name
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "kvferry"}
    card |= {"max_model_len": gateway.limits.max_model_len}

    def check_model(body: Body) -> None:
        if body.model and body.model not in (model, gateway.settings.model):
            raise InvalidRequest(
                f"There is no model '{body.model[:200]}' here. Use '{model}'.", "model", "model_not_found"
            )

    async def answer(body: GenerationBody, requests: list[Request], reply: Reply) -> Response:
        if body.stream:
            events = _server_events(gateway, requests, reply, body.stream_options)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async with aclosing(gateway.dispatcher.generate(requests)) as batches:
            async for batch in batches:
                for event in batch:
                    reply.collect(event)
        return json_response(reply.whole())

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        """Continue each prompt."""
        check_model(body)
        name, params, given = f"cmpl-{uuid.uuid4().hex}", body.params(), body.prompts
        is_text = isinstance(given[0], str)
        prompts = await gateway.encode(given, body.add_special_tokens) if is_text else given
        requests = gateway.make_requests(name, prompts, params, body.max_tokens is not None, body.cache_salt)
        echoes = None
        if body.echo:
            decoded = zip(given, await gateway.decode(prompts, "prompt"), strict=True)
            echoes = [Echo(original if is_text else text, first) for original, (text, first) in decoded]
        return await answer(body, requests, CompletionReply(name, model, requests, echoes))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """Reply to a conversation."""
        check_model(body)
        name, params = f"chatcmpl-{uuid.uuid4().hex}", body.params()
        prompt = await gateway.encode_chat(*body.template_input(body.messages))
        requests = gateway.make_requests(name, [prompt], params, True, body.cache_salt)
        return await answer(body, requests, ChatReply(name, model, requests))

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        """The token ids of a text or a conversation."""
        check_model(body)
        if body.messages is not None:
            ids = await gateway.encode_chat(*body.template_input(body.messages))
        else:
            ids = (await gateway.encode([body.prompt or ""], body.add_special_tokens))[0]
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": gateway.limits.max_model_len})

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        """The text of token ids."""
        check_model(body)
        return json_response({"prompt": (await gateway.decode([body.tokens], "tokens"))[0][0]})

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(Body(model=name))
        return card

    @app.get("/health")
    async def health() -> Response:
        """200 when a request can be served, or queued for a pool that is scaled to zero. Otherwise 503."""
        problems = await gateway.problems()
        return json_response(
            {"status": "unavailable", "problems": problems} if problems else {"status": "ok"}, 503 if problems else 200
        )

    @app.get("/version")
    async def get_version() -> Json:
        return {"version": app.version}

    @app.get("/v1/cluster")
    async def cluster() -> Json:
        """The replicas, their queues and blocks, and running totals."""
        return await gateway.cluster()

    @app.post("/v1/cluster/replicas/{replica}/drain")
    async def drain(replica: str) -> Json:
        """Move the replica's streams away, and retire it."""
        if not await gateway.drain(replica):
            raise InvalidRequest(
                f"There is no replica '{replica}'. GET /v1/cluster lists them.", "id", "replica_not_found"
            )
        return {"id": replica, "state": "draining"}

    return app


async def _server_events(
    gateway: Gateway, requests: list[Request], reply: Reply, options: StreamOptions
) -> AsyncIterator[str]:
    """A server-sent event for each token, and one write for all that arrived together."""

    def line(data: Any) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    def chunk(piece: Json) -> str:
        usage = reply.usage() if options.continuous_usage_stats else None
        return line(reply.chunk([piece], usage=usage) if options.include_usage else reply.chunk([piece]))

    try:
        async with aclosing(gateway.dispatcher.generate(requests)) as batches:
            async for batch in batches:
                yield "".join(chunk(reply.piece(event)) for event in batch)
        ending = line(reply.chunk([], usage=reply.usage())) if options.include_usage else ""
    except Exception as error:  # the status has been sent
        ending = line(describe(error)[1])
    yield ending + "data: [DONE]\n\n"
