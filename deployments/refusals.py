"""Why a request gets no reply, in OpenAI's error shape and never with a traceback. Every protocol starts from this."""

import logging
from typing import Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import TokenEvent

STATUS_OF_CODE = {"invalid_api_key": 401, "model_not_found": 404, "replica_not_found": 404, "request_too_large": 413}

logger = logging.getLogger(__name__)


class Unavailable(Exception):
    """The request can't be finished, through no fault in what the client sent."""

    def __init__(self, message: str, status: int, code: str = "engine_unavailable") -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_of(event: TokenEvent) -> Exception:
    """Why an event has the finish reason `error`."""
    message = event.error or ""
    return Unavailable(message, 500, "internal_error") if event.internal_error else InvalidRequest(message)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    param = None
    if isinstance(error, InvalidRequest):
        message, status, code, param = str(error), STATUS_OF_CODE.get(error.code, 400), error.code, error.param
    elif isinstance(error, Unavailable):
        message, status, code = str(error), error.status, error.code
    else:
        logger.error("A request failed.", exc_info=error)
        message, status, code = "The server failed. See its log.", 500, "internal_error"
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
