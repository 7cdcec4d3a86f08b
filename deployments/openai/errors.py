"""Refusals as HTTP responses."""

import json
from collections.abc import Container
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvferry.deployments.access import ApiKey
from kvferry.deployments.refusals import Unavailable, describe
from kvferry.engine.errors import InvalidRequest

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII only: a message may quote a lone surrogate from the request.
    return Response(json.dumps(content, separators=(",", ":")), status, HEADERS.get(status), "application/json")


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Unavailable(f"{error.detail}. /docs lists the routes.", error.status_code, f"http_{error.status_code}")
    elif isinstance(error, ClientDisconnect):
        error = InvalidRequest("The client hung up before the body's end.")
    status, body = describe(error)
    return json_response(body, status)


def handle_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (InvalidRequest, HTTPException, ClientDisconnect, Unavailable, Exception):
        app.add_exception_handler(kind, answer)


def require_key(app: FastAPI, key: ApiKey, open_paths: Container[str]) -> None:
    """Before routing, so that a route added later is guarded too."""

    def guard(inner: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) not in open_paths:
                try:
                    key.check(Headers(scope=scope).get("authorization", ""))
                except InvalidRequest as error:
                    return await error_response(error)(scope, receive, send)
            await inner(scope, receive, send)

        return guarded

    app.add_middleware(guard)
