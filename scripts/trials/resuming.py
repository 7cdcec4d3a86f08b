"""A client of resumable streams. It goes on where a connection broke, and can break one on purpose."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from http import HTTPStatus
from itertools import pairwise
from typing import Any

from trials.client import Json

RESPONSES = "/v1/responses"
RESUMABLE = ("stream_interrupted", "server_stopping")
PATIENCE_SECONDS = 180  # without an event, after which the stream counts as lost
RETRY_SECONDS = 0.1


class Interrupted(Exception):
    """The stream can be resumed."""


class Failed(Exception):
    """The server has ended the stream for good."""


class ResumedStream:
    """One chat, completion or background response. `run` reads it to its end."""

    def __init__(self, url: str, path: str, body: Json, drop_after: int | None = None) -> None:
        """It closes its connection once, after `drop_after` events."""
        self._address, self._path, self._drop_after = url.removeprefix("http://"), path, drop_after
        opt_in = {"background": True} if path == RESPONSES else {"resumable": True}
        usage = {} if path == RESPONSES else {"stream_options": {"include_usage": True}}
        self._body = json.dumps(body | {"stream": True} | opt_in | usage).encode()
        self.events: list[Json] = []
        self.times = [time.monotonic()]  # its start, and each event
        self.connections = 0
        self.error: str | None = None

    @property
    def longest_pause(self) -> float:
        """The wait for the first event counts."""
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0.0)

    def run(self) -> "ResumedStream":
        while True:
            try:
                self._read()
                return self
            except Failed as error:
                self.error = str(error)
                return self
            except (Interrupted, OSError, http.client.HTTPException) as error:
                if time.monotonic() - self.times[-1] > PATIENCE_SECONDS:
                    self.error = f"No event came for {PATIENCE_SECONDS} s: {error!r}"
                    return self
                time.sleep(RETRY_SECONDS)

    def result(self) -> Json:
        """All that must not depend on where it ran or how it was cut. A repeated or missing event shows in it."""
        found: Json = {}
        if self._path != RESPONSES:
            for event in self.events:
                _gather(found, "choices", event["choices"])
            tokens = self.events[-1]["usage"]["completion_tokens"]
            return found | {"tokens": tokens, "ids": len({event["id"] for event in self.events})}
        for event in self.events:
            if "delta" in event:
                _gather(found, event["type"], event["delta"])
        last = self.events[-1]["response"]
        _gather(found, "output", last["output"])
        numbers = [event["sequence_number"] for event in self.events]
        in_order = numbers == list(range(len(numbers))) and last["id"] == self.events[0]["response"]["id"]
        return found | {"tokens": last["usage"]["output_tokens"], "status": last["status"], "in order": in_order}

    def _read(self) -> None:
        self.connections += 1
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=PATIENCE_SECONDS)) as connection:
            for data in _data_lines(self._request(connection)):
                if data == b"[DONE]":
                    return
                event = json.loads(data)
                if error := event if event.get("type") == "error" else event.get("error"):
                    raise (Interrupted if error.get("code") in RESUMABLE else Failed)(error["message"])
                if event.get("type") == "response.failed":
                    raise Failed(event["response"]["error"]["message"])
                self.events.append(event)
                self.times.append(time.monotonic())
                if event.get("type") in ("response.completed", "response.incomplete"):
                    return
                if len(self.events) == self._drop_after:
                    raise Interrupted("It was dropped on purpose.")
        raise Interrupted("It ended early.")

    def _request(self, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json"}
        if self.events and self._path == RESPONSES:
            name, last = self.events[0]["response"]["id"], self.events[-1]["sequence_number"]
            connection.request("GET", f"{RESPONSES}/{name}?stream=true&starting_after={last}")
        else:
            headers |= {"Last-Event-ID": self.events[-1]["event_id"]} if self.events else {}
            connection.request("POST", self._path, self._body, headers)
        response = connection.getresponse()
        if response.status == HTTPStatus.OK:
            return response
        text = response.read().decode()
        is_proxys = not text.startswith("{")
        can_resume = is_proxys or any(code in text for code in RESUMABLE)
        raise (Interrupted if can_resume else Failed)(f"{response.status} {text}")


def _data_lines(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """A line that the connection's end has cut short is left out."""
    for line in response:
        if line.startswith(b"data: ") and line.endswith(b"\n"):
            yield line[6:].strip()


def _gather(found: Json, path: str, value: Any) -> None:
    """Join the pieces of text that have the same place in their events, and list the numbers. Ids are new each time."""
    if isinstance(value, dict):
        for key in value.keys() - {"id", "call_id", "index"}:
            _gather(found, f"{path}[{value.get('index', '')}].{key}", value[key])
    elif isinstance(value, list):
        for each in value:
            _gather(found, path, each)
    elif isinstance(value, str):
        found[path] = found.get(path, "") + value
    elif value is not None:
        found.setdefault(path, []).append(value)
