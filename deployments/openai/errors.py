"""Every failure in OpenAI's error shape, and never a traceback."""

import json
import logging
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvferry.deployments.dispatcher import Unavailable
from kvferry.engine.errors import InvalidRequest, explain

MOST_BODY_BYTES = 32 << 20

logger = logging.getLogger(__name__)


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII only: a message may quote a lone surrogate from the request.
    return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, param, code = 400, None, "invalid_value"
    if isinstance(error, RequestValidationError):
        error = _first_problem(error)
    if isinstance(error, InvalidRequest):
        message, param, code = str(error), error.param, error.code
        status = 404 if code.endswith("_not_found") else 400
    elif isinstance(error, HTTPException):
        message, status, code = str(error.detail), error.status_code, f"http_{error.status_code}"
    elif isinstance(error, Unavailable):
        message, status, code = str(error), error.status, "engine_unavailable"
    else:
        logger.error("A request failed.", exc_info=error)
        message, status, code = "The server failed. See its log.", 500, "internal_error"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _first_problem(error: RequestValidationError) -> InvalidRequest:
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequest):
        return cause
    if problem["type"] == "json_invalid":
        return InvalidRequest(
            f"The body is not valid JSON: {cause} at character {problem['loc'][-1]}.", code="invalid_json"
        )
    place = problem["loc"][1:]
    if not place and problem["type"] == "missing":
        return InvalidRequest("The body is empty. Send a JSON object.", code="invalid_json")
    return InvalidRequest(explain([problem | {"loc": place}]), str(place[0]) if place else None)


def handle_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        status, body = describe(error)
        return json_response(body, status)

    for kind in (RequestValidationError, InvalidRequest, HTTPException, Unavailable, Exception):
        app.add_exception_handler(kind, answer)
    app.add_middleware(BodyLimit)


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MOST_BODY_BYTES:
                raise HTTPException(413, f"The body is over {MOST_BODY_BYTES >> 20}MiB. Send less in each request.")
            return message

        await self._app(scope, counted, send)
