"""Holds what the server writes to the types of `openai` and `anthropic`, which don't check it themselves."""

import json

from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent | ErrorResponse)


def named_events(text):
    events = []
    for record in text.removesuffix("\n\n").split("\n\n"):
        name, data = record.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def checked_response_events(events):
    for event in events:
        RESPONSE_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def checked_message_events(events):
    for event in events:
        if event != {"type": "ping"}:
            MESSAGE_EVENT.validate_python(event)
    return events


def checked_response(body):
    Response.model_validate(body)
    return body


def checked_message(body):
    Message.model_validate(body)
    return body
