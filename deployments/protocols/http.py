"""What the protocols over HTTP share: the app, its key, reading bodies, and errors."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.access import ApiKey
from kvferry.deployments.dispatch.admission import Share
from kvferry.deployments.dispatch.turns import Turns
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.offloading import offloaded
from kvferry.deployments.protocols.bodies import B, Json, check_size, error_body, read_body
from kvferry.deployments.refusals import Refusal, Unavailable
from kvferry.deployments.telemetry.record import current_record
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.engine.errors import InvalidRequest

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
OPEN_PATHS = ("/health", "/status")
FORM_TYPES = ("application/x-www-form", "multipart/", "text/plain")  # a web page may post these anywhere without asking
UNRECORDED_PATHS = (*OPEN_PATHS, "/metrics", "/v1/cluster")  # they are polled
UPLOAD_SECONDS = 300  # after which a body that is still on its way gives up its share of max_pending_size
NEW_REQUESTS = 4  # that begin in one turn of the event loop
SPLIT_DEPTH = 5  # reaches the logprobs of one token

_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII only: a message may quote a lone surrogate


def create_app(gateway: Gateway, routes: Iterable[Callable[[FastAPI, Gateway], None]]) -> FastAPI:
    async def answer(request: Request, error: Exception) -> Response:
        return _error_response(error, request.scope)

    app = FastAPI(title="kvferry", version=version("kvferry"), redoc_url=None)
    app.state.limits, app.state.bodies = gateway.model.settings.limits, []
    app.state.error_bodies, app.state.admission = {}, gateway.admission
    for kind in (InvalidRequest, HTTPException, ClientDisconnect, Unavailable, Exception):
        app.add_exception_handler(kind, answer)
    app.add_middleware(_require_key, gateway.key)
    app.add_middleware(_record, gateway.recorder)
    for add_routes in routes:
        add_routes(app, gateway)
    _, schemas = models_json_schema(app.state.bodies, ref_template="#/components/schemas/{model}")
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def post(
    app: FastAPI, path: str, kind: type[B], headers: bool = False
) -> Callable[[Callable[..., Awaitable[Response]]], None]:
    """Decorates a handler of this kind of body. FastAPI itself would parse a body before any limit is applied.

    With `headers`, the handler gets those too.
    """
    limits, admission = app.state.limits, app.state.admission

    def register(handler: Callable[..., Awaitable[Response]]) -> None:
        async def read(request: Request, share: Share) -> B:
            raw = await _read(request, limits, share)
            # A stream that resumes has been admitted.
            if getattr(kind, "queues", False) and "last-event-id" not in request.headers:
                admission.queue.check(1)
            return await offloaded(len(raw), lambda: read_body(kind, raw, limits))

        async def route(request: Request) -> Response:
            with admission.body() as share:
                body = await read(request, share)
                return await (handler(body, request.headers) if headers else handler(body))

        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=handler.__name__, description=handler.__doc__, openapi_extra=extra)(route)
        app.state.bodies.append((kind, "validation"))

    return register


def errors_under(app: FastAPI, path: str, write: Callable[[Refusal], Json]) -> None:
    """Give the errors of this path, and of those below it, another shape than OpenAI's."""
    app.state.error_bodies[path] = write


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, HEADERS.get(status), "application/json")


async def large_json_response(make: Callable[[], Any]) -> Response:
    """For content that may be large. It is made and encoded in a thread."""
    body = await asyncio.to_thread(lambda: "".join(_pieces(make(), SPLIT_DEPTH)).encode())
    return Response(body, media_type="application/json")


def _pieces(value: Any, depth: int) -> Iterator[str]:
    """The JSON encoder keeps the interpreter's lock until it is done, so it is given a piece at a time."""
    if depth and value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_encode(str(key))}:"
            yield from _pieces(item, depth - 1)
        yield "}"
    elif depth and value and isinstance(value, list) and isinstance(value[-1], dict):
        for number, item in enumerate(value):
            yield "," if number else "["
            yield from _pieces(item, depth - 1)
        yield "]"
    else:
        yield _encode(value)


def _error_response(error: Exception, scope: Scope) -> Response:
    if isinstance(error, HTTPException):
        error = Unavailable(f"{error.detail}. /docs lists the routes.", error.status_code, f"http_{error.status_code}")
    elif isinstance(error, ClientDisconnect):
        current_record().hang_up()
        error = InvalidRequest("The client hung up before the body's end.")
    refusal = Refusal.of(error)
    shapes = scope["app"].state.error_bodies
    write = next((shapes[path] for path in shapes if _path(scope).startswith(path)), error_body)
    return json_response(write(refusal), refusal.status)


def _path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _record(inner: ASGIApp, recorder: Recorder) -> ASGIApp:
    """Serve has given the request its X-Request-Id, and returns that. `Refusal.of` records any error."""
    turns = Turns(NEW_REQUESTS)

    async def recorded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _path(scope) in UNRECORDED_PATHS:
            return await inner(scope, receive, send)
        known = (route.path for route in scope["app"].routes if route.matches(scope)[0] is not Match.NONE)
        with recorder.recording(next(known, "unknown"), Headers(scope=scope)):
            await turns.take()
            await inner(scope, receive, send)

    return recorded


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


async def _read(request: Request, limits: LimitSettings, share: Share) -> bytes:
    if request.headers.get("content-type", "").lower().startswith(FORM_TYPES):
        raise InvalidRequest("The body must be JSON. Send it with Content-Type: application/json.", code="invalid_json")
    check_size(int(request.headers.get("content-length", 0)), limits)
    raw = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                raw += part
                check_size(len(raw), limits)
                share.resize(len(raw))
    except TimeoutError:
        message = f"The body took over {UPLOAD_SECONDS} s to arrive. Send it faster."
        raise Unavailable(message, 408, "slow_upload") from None
    return bytes(raw)
