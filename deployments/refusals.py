"""Why a request gets no reply, never with a traceback. Each protocol writes this in its own form."""

import logging
from typing import NamedTuple

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.telemetry.record import current_record
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import TokenEvent
from kvferry.engine.sizes import format_size

STATUS_OF_CODE = {"invalid_api_key": 401, "request_too_large": 413}
STATUS_OF_CODE |= dict.fromkeys(("model_not_found", "replica_not_found", "response_not_found"), 404)

logger = logging.getLogger(__name__)


class Unavailable(Exception):
    """The request can't be finished, through no fault in what the client sent."""

    def __init__(self, message: str, status: int, code: str = "engine_unavailable") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Refusal(NamedTuple):
    status: int  # of HTTP
    message: str
    code: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """It also goes into the record of the request that is being served."""
        status, code = status_of(error)
        record = current_record()
        record.fail(status, code)
        if isinstance(error, InvalidRequest):
            return cls(status, str(error), code, error.param)
        if isinstance(error, Unavailable):
            return cls(status, str(error), code)
        logger.error("Request %r failed.", record.id, exc_info=error)
        return cls(status, "The server failed. See its log.", code)


def status_of(error: Exception) -> tuple[int, str]:
    """The HTTP status, and the error's code."""
    if isinstance(error, InvalidRequest):
        return STATUS_OF_CODE.get(error.code, 400), error.code
    return (error.status, error.code) if isinstance(error, Unavailable) else (500, "internal_error")


def error_of(event: TokenEvent) -> Exception:
    """Why an event has the finish reason `error`."""
    message = event.error or ""
    return Unavailable(message, 500, "internal_error") if event.internal_error else InvalidRequest(message)


def over_limit(what: str, key: str, limits: LimitSettings, param: str | None = None) -> InvalidRequest:
    limit = getattr(limits, key)
    return InvalidRequest(
        f"{what}, above this server's limit of {format_size(limit) if key.endswith('_size') else f'{limit:,}'}. "
        f"Ask for less, or raise limits.{key}.",
        param,
        "request_too_large" if key == "max_body_size" else "limit_exceeded",
    )
