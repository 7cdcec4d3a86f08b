"""Turns the engine's events into the one stream of deltas that every protocol writes from."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.text.parts import Arguments, CallStart, Part, Text
from kvferry.engine.text.tools import CallParser


class Echo(NamedTuple):
    """A prompt as it leads its reply."""

    text: str
    first_token: bytes
    offsets: list[int]  # where each token starts in the text


class Delta(NamedTuple):
    """What is new of one choice."""

    choice: int  # counted through all the prompts' choices
    parts: Sequence[Part]  # there may be none, and none has an empty text
    finish_reason: str | None  # stop, length or tool_calls
    event: TokenEvent  # has the tokens, the logprobs and any embedding

    @property
    def text(self) -> str:
        """Without the reasoning and the calls."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))


class Reply:
    """The engine's requests for one `InferenceRequest`, and what has come of them."""

    def __init__(
        self,
        name: str,
        model: str,
        requests: Sequence[Request],
        echoes: Sequence[Echo],
        parser: Callable[[], CallParser] | None,
    ) -> None:
        self.name, self.model, self.requests, self.echoes = name, model, requests, echoes
        self.params = requests[0].params
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # those of the completion tokens that were thinking
        self._first_index = {request.id: number * self.params.n for number, request in enumerate(requests)}
        self._parsers = [parser() for _ in range(len(requests) * self.params.n)] if parser else None
        self._calls: Counter[int] = Counter()
        self._cached: dict[str, int] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    def read(self, event: TokenEvent) -> Delta:
        """Call it once for each event, in order."""
        self.completion_tokens += len(event.token_ids)
        self._cached.setdefault(event.request_id, event.cached_tokens)
        index = self._first_index[event.request_id] + event.choice
        if not self._parsers:
            return Delta(index, [Text(event.text)] if event.text else [], event.finish_reason, event)
        text, calls = self._parsers[index].feed(event.text, last=bool(event.finish_reason))
        parts: list[Part] = [Text(text)] if text else []
        for number, call in enumerate(calls, self._calls[index]):
            call_id = hashlib.sha256(f"{self.name} {index} {number}".encode()).hexdigest()[:9]
            parts += [CallStart(number, call_id, call.name), Arguments(number, call.arguments)]
        self._calls[index] += len(calls)
        called = self._calls[index] and event.finish_reason == "stop"
        return Delta(index, parts, "tool_calls" if called else event.finish_reason, event)
