"""What the protocols over HTTP share: the app, its key, reading bodies, and errors."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.access import ApiKey
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.protocols.bodies import B, Json, check_size, error_body, parse, read_json
from kvferry.deployments.refusals import Refusal, Unavailable
from kvferry.engine.errors import InvalidRequest

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
OPEN_PATHS = ("/health", "/status")
FORM_TYPES = ("application/x-www-form", "multipart/", "text/plain")  # a web page may post these anywhere without asking
SMALL_BODY = 16 << 10  # bytes that take less time to parse than to pass to a thread


def create_app(gateway: Gateway, routes: Iterable[Callable[[FastAPI, Gateway], None]]) -> FastAPI:
    async def answer(request: Request, error: Exception) -> Response:
        return _error_response(error, request.scope)

    app = FastAPI(title="kvferry", version=version("kvferry"), redoc_url=None)
    app.state.limits, app.state.bodies = gateway.model.settings.limits, []
    app.state.error_bodies = {}
    for kind in (InvalidRequest, HTTPException, ClientDisconnect, Unavailable, Exception):
        app.add_exception_handler(kind, answer)
    app.add_middleware(_require_key, gateway.key)
    for add_routes in routes:
        add_routes(app, gateway)
    _, schemas = models_json_schema(app.state.bodies, ref_template="#/components/schemas/{model}")
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def post(app: FastAPI, path: str, kind: type[B]) -> Callable[[Callable[[B], Awaitable[Response]]], None]:
    """Decorates a handler of this kind of body. FastAPI itself would parse a body before any limit is applied."""

    def register(handler: Callable[[B], Awaitable[Response]]) -> None:
        async def route(request: Request) -> Response:
            raw = await _read(request, app.state.limits)

            def body() -> B:
                return parse(kind, read_json(raw, app.state.limits))

            return await handler(body() if len(raw) <= SMALL_BODY else await asyncio.to_thread(body))

        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=handler.__name__, description=handler.__doc__, openapi_extra=extra)(route)
        app.state.bodies.append((kind, "validation"))

    return register


def errors_under(app: FastAPI, path: str, write: Callable[[Refusal], Json]) -> None:
    """Give the errors of this path, and of those below it, another shape than OpenAI's."""
    app.state.error_bodies[path] = write


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII only: a message may quote a lone surrogate from the request.
    return Response(json.dumps(content, separators=(",", ":")), status, HEADERS.get(status), "application/json")


def _error_response(error: Exception, scope: Scope) -> Response:
    if isinstance(error, HTTPException):
        error = Unavailable(f"{error.detail}. /docs lists the routes.", error.status_code, f"http_{error.status_code}")
    elif isinstance(error, ClientDisconnect):
        error = InvalidRequest("The client hung up before the body's end.")
    refusal = Refusal.of(error)
    shapes = scope["app"].state.error_bodies
    write = next((shapes[path] for path in shapes if _path(scope).startswith(path)), error_body)
    return json_response(write(refusal), refusal.status)


def _path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _require_key(inner: ASGIApp, key: ApiKey) -> ASGIApp:
    """It comes before routing, so that a route added later is guarded too."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and _path(scope) not in OPEN_PATHS:
            headers = Headers(scope=scope)
            try:
                key.check(headers.get("authorization", ""), headers.get("x-api-key", ""))
            except InvalidRequest as error:
                return await _error_response(error, scope)(scope, receive, send)
        await inner(scope, receive, send)

    return guarded


async def _read(request: Request, limits: LimitSettings) -> bytes:
    if request.headers.get("content-type", "").lower().startswith(FORM_TYPES):
        raise InvalidRequest("The body must be JSON. Send it with Content-Type: application/json.", code="invalid_json")
    check_size(int(request.headers.get("content-length", 0)), limits)
    raw = bytearray()
    async for part in request.stream():
        raw += part
        check_size(len(raw), limits)
    return bytes(raw)
