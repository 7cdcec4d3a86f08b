"""The log's one line for each request."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from kvferry.deployments.telemetry.record import RequestRecord

PLAIN = re.compile(r"[\w./:{}-]+", re.ASCII)

_encode = json.JSONEncoder(separators=(",", ":")).encode


def facts(record: RequestRecord) -> dict[str, Any]:
    """What a request never reached is None."""
    moves = [
        {"from": move.source, "to": move.target, "cause": move.cause, "reason": move.reason, "prompts": prompts}
        for move, prompts in record.moves().items()
    ]
    return {
        "id": record.id,
        "route": record.route,
        "model": record.model,
        "status": record.status,
        "outcome": record.outcome,
        "error": record.error,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        "queue_s": _rounded(record.queue_seconds),
        "first_token_s": _rounded(record.first_token_seconds),
        "total_s": _rounded(record.seconds),
        "replicas": record.replicas(),
        "moves": moves,
    }


def json_line(record: RequestRecord) -> str:
    return _encode({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": "request"} | facts(record))


def text_line(record: RequestRecord) -> str:
    """In logfmt, without the empty fields."""
    shown = facts(record)
    shown["replicas"] = ",".join(shown["replicas"])
    shown["moves"] = "; ".join(map(_move_text, shown["moves"]))
    return "Request " + " ".join(f"{key}={_quoted(value)}" for key, value in shown.items() if value not in (None, ""))


def _move_text(move: dict[str, Any]) -> str:
    reason = f" ({move['reason']})" if move["reason"] else ""
    prompts = f", {move['prompts']} prompts" if move["prompts"] > 1 else ""
    return f"{move['from']} to {move['to'] or 'none'}: {move['cause']}{reason}{prompts}"


def _quoted(value: object) -> str:
    """A client chooses the id, which must not pass for another field or another line."""
    return str(value) if PLAIN.fullmatch(str(value)) else _encode(value)


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
