"""Writes a reply's deltas as a response and its events."""

import math
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.processing.reply import Delta, Reply
from kvferry.deployments.protocols.bodies import Json
from kvferry.deployments.protocols.responses.tools import Toolbox
from kvferry.deployments.refusals import Refusal
from kvferry.engine.request import TokenEvent
from kvferry.engine.text.parts import Arguments, CallStart, Part, Reasoning, Text

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Kind(NamedTuple):
    """A type of output item."""

    type: str
    id_prefix: str
    events: str  # what the types of its delta and done events start with
    field: str  # that holds its text
    part: str | None = None  # the type of its one content part


MESSAGE = Kind("message", "msg", "response.output_text", "text", "output_text")
REASONING = Kind("reasoning", "rs", "response.reasoning_text", "text", "reasoning_text")
FUNCTION_CALL = Kind("function_call", "fc", "response.function_call_arguments", "arguments")
CUSTOM_CALL = Kind("custom_tool_call", "ctc", "response.custom_tool_call_input", "input")


def response_id_of(item_id: str) -> str:
    """An output item's id holds its response's, so that a reference to the item can be looked up."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


class OutputItem:
    """An item that is being written."""

    def __init__(self, kind: Kind, reply_name: str, index: int, fields: Json) -> None:
        self.kind, self._index = kind, index
        self._head = {"id": f"{kind.id_prefix}_{reply_name}_{index}", "type": kind.type} | fields
        self._place = {"item_id": self._head["id"], "output_index": index} | ({"content_index": 0} if kind.part else {})
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    def begin(self) -> list[Json]:
        empty: Json = {"content": []} if self.kind.part else {self.kind.field: ""}
        item = self._head | {"status": "in_progress"} | empty
        events = [{"type": "response.output_item.added", "output_index": self._index, "item": item}]
        if self.kind.part:
            events.append({"type": "response.content_part.added", **self._place, "part": self._part("", [])})
        return events

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._pieces.append(text)
        self._logprobs += logprobs
        return self._event("delta", {"delta": text}, logprobs)

    def end(self, status: str) -> tuple[Json, list[Json]]:
        """The whole item, and its last events."""
        text = "".join(self._pieces)
        item = self._head | {"status": status}
        events = [self._event("done", {self.kind.field: text}, self._logprobs)]
        if self.kind.part:
            part = self._part(text, self._logprobs)
            item["content"] = [part]
            events.append({"type": "response.content_part.done", **self._place, "part": part})
        else:
            item[self.kind.field] = text
        return item, [*events, {"type": "response.output_item.done", "output_index": self._index, "item": item}]

    def _event(self, stage: str, fields: Json, logprobs: list[Json]) -> Json:
        event = {"type": f"{self.kind.events}.{stage}", **self._place, **fields}
        return event | {"logprobs": logprobs} if self.kind is MESSAGE else event

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        part: Json = {"type": self.kind.part, "text": text}
        return part | {"annotations": [], "logprobs": logprobs} if self.kind is MESSAGE else part


class ResponseWriter:
    """Each method returns the events that are due. `response` is made of what they held."""

    def __init__(self, reply: Reply, echo: Json, toolbox: Toolbox, created: int) -> None:
        self.reply, self.id, self._toolbox = reply, f"resp_{reply.name}", toolbox
        self._begun: Json = echo | {
            "id": self.id,
            "object": "response",
            "created_at": created,
            "model": reply.model,
            "temperature": reply.params.temperature,
            "top_p": reply.params.top_p,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        self.response = self._begun  # it is replaced at the end, and never changed: events hold it
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._logprobs: list[Json] = []  # of tokens whose text has yet to come

    async def events(self, batches: Events) -> AsyncIterator[list[Json]]:
        """All but the last event, which has to wait until the response is stored."""
        yield self.first_events()
        try:
            async for batch in batches:
                yield [each for event in batch for each in self.write(self.reply.read(event))]
        except Exception as error:  # the status has been sent
            self.fail(Refusal.of(error))

    def first_events(self) -> list[Json]:
        return [{"type": "response.created", "response": self._begun}, *self.in_progress()]

    def in_progress(self) -> list[Json]:
        """Also the keep-alive: Codex doesn't count a comment line as a sign of life."""
        return [{"type": "response.in_progress", "response": self._begun}]

    def write(self, delta: Delta) -> list[Json]:
        self._logprobs += _logprobs(delta.event)
        events = [event for part in delta.parts for event in self._add(part)]
        if delta.finish_reason == "length":
            events += self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif delta.finish_reason:
            if not (self._open or self._output):  # agents take a response with no item as a cue to ask again
                events += self._begin_item(MESSAGE, {"role": "assistant"})
            events += self._end("completed", completed_at=int(time.time()))
        return events

    def last_event(self) -> Json:
        return {"type": f"response.{self.response['status']}", "response": self.response}

    def fail(self, refusal: Refusal) -> None:
        """The open item's last events aren't sent: a client would run a call that they announced."""
        self._end_item("incomplete")
        code = "invalid_prompt" if refusal.status == 400 else "server_error"
        self._end("failed", error={"code": code, "message": refusal.message})

    def _add(self, part: Part) -> list[Json]:
        if isinstance(part, CallStart):
            fields = {"call_id": f"call_{part.id}"} | self._toolbox.names_of(part.name)
            return self._begin_item(CUSTOM_CALL if part.custom else FUNCTION_CALL, fields)
        events, logprobs, self._logprobs = [], self._logprobs, []
        kind = MESSAGE if isinstance(part, Text) else REASONING
        if not isinstance(part, Arguments) and (self._open is None or self._open.kind is not kind):
            events = self._begin_item(kind, {"summary": []} if isinstance(part, Reasoning) else {"role": "assistant"})
            logprobs = _last_covering(logprobs, part.text)
        assert self._open
        return [*events, self._open.add(part.text, logprobs if isinstance(part, Text) else [])]

    def _begin_item(self, kind: Kind, fields: Json) -> list[Json]:
        events = self._end_item("completed")
        self._open = OutputItem(kind, self.reply.name, len(self._output), fields)
        return events + self._open.begin()

    def _end_item(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        item, events = self._open.end(status)
        self._output.append(item)
        self._open = None
        return events

    def _end(self, status: str, **fields: object) -> list[Json]:
        events, reply = self._end_item(status), self.reply
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        self.response = self._begun | {"status": status, "output": self._output, "usage": usage} | fields
        return events


def _logprobs(event: TokenEvent) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelling = event.spellings[token]
        finite = logprob if math.isfinite(logprob) else LOWEST_LOGPROB
        return {"token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": finite}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}
        for each in event.logprobs
    ]


def _last_covering(logprobs: list[Json], text: str) -> list[Json]:
    """The tokens of an item's first text, without those of the marker that came before it."""
    missing, start = len(text.encode()), len(logprobs)
    while start and missing > 0:
        start -= 1
        missing -= len(logprobs[start]["bytes"])
    return logprobs[start:]
