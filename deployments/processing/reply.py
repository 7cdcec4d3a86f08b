"""Turns the engine's events into the one stream of deltas that every protocol writes from."""

import hashlib
import string
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.text.parser import ReplyForm, ReplyParser
from kvferry.engine.text.parts import Part, Text

ID_CHARACTERS = string.ascii_letters + string.digits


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
        self, name: str, model: str, requests: Sequence[Request], echoes: Sequence[Echo], form: ReplyForm | None
    ) -> None:
        self.name, self.model, self.requests, self.echoes = name, model, requests, echoes
        self.params, self._form = requests[0].params, form
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.completion_tokens = 0
        self._first_index = {request.id: number * self.params.n for number, request in enumerate(requests)}
        choices = range(len(requests) * self.params.n)
        self._parsers = [ReplyParser(form, partial(_call_id, name, choice)) for choice in choices] if form else None
        self._cached: dict[str, int] = {}
        self._thought: dict[int, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle, has read no event."""
        return Reply, (self.name, self.model, self.requests, self.echoes, self._form)

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    @property
    def reasoning_tokens(self) -> int:
        """Those of the completion tokens that were thinking."""
        return sum(self._thought.values())

    def read(self, event: TokenEvent) -> Delta:
        """Call it once for each event, in order."""
        self.completion_tokens += len(event.token_ids)
        self._cached.setdefault(event.request_id, event.cached_tokens)
        index, finish_reason = self._first_index[event.request_id] + event.choice, event.finish_reason
        if not self._parsers:
            return Delta(index, [Text(event.text)] if event.text else [], finish_reason, event)
        if event.thinking_tokens:
            self._thought[index] = event.thinking_tokens
        parser = self._parsers[index]
        parts = parser.feed(event.text, last=bool(finish_reason))
        return Delta(
            index, parts, "tool_calls" if finish_reason == "stop" and parser.has_called else finish_reason, event
        )


def _call_id(reply: str, choice: int, number: int) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    digest = hashlib.sha256(ascii((reply, choice, number)).encode()).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:9])
