"""Turns a request's events into OpenAI's replies, whole or as chunks."""

import base64
import math
import random
import string
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kvferry.deployments.text_work import Echo
from kvferry.engine.outputs import floats
from kvferry.engine.request import Request, TokenEvent, TokenLogprobs
from kvferry.engine.text.tools import CallParser

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    """A token in a completion's logprobs."""

    token: str
    logprob: float | None
    top: Json | None
    offset: int


class Reply(ABC):
    @abstractmethod
    def collect(self, event: TokenEvent) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...


class EmbeddingReply(Reply):
    def __init__(self, model: str, requests: Sequence[Request], as_base64: bool) -> None:
        self._model, self._requests, self._as_base64 = model, requests, as_base64
        self._vectors: dict[str, str | list[float]] = {}

    def collect(self, event: TokenEvent) -> None:
        assert event.embedding
        self._vectors[event.request_id] = (
            base64.b64encode(event.embedding).decode() if self._as_base64 else floats(event.embedding)
        )

    def whole(self) -> Json:
        data = [
            {"object": "embedding", "index": n, "embedding": self._vectors[each.id]}
            for n, each in enumerate(self._requests)
        ]
        tokens = sum(len(request.prompt) for request in self._requests)
        return {
            "object": "list",
            "model": self._model,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class ChoiceReply(Reply):
    """The unstreamed reply is the streamed pieces joined, so the two can't differ."""

    kind: str
    chunk_kind: str

    def __init__(self, name: str, model: str, requests: Sequence[Request]) -> None:
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._requests, self._n = requests, requests[0].params.n
        self._number = {request.id: number for number, request in enumerate(requests)}
        self._generated = 0
        self._cached: dict[str, int] = {}
        self._pieces: dict[int, list[Json]] = {}

    def piece(self, event: TokenEvent) -> Json:
        """One event as a streamed choice."""
        self._generated += len(event.token_ids)
        self._cached.setdefault(event.request_id, event.cached_tokens)
        index = self._number[event.request_id] * self._n + event.choice
        ending = {"finish_reason": event.finish_reason} | (
            {"stop_reason": event.stop_reason} if event.finish_reason else {}
        )
        return {"index": index, **ending, **self._content(index, event)}

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices, **more}

    def collect(self, event: TokenEvent) -> None:
        piece = self.piece(event)
        self._pieces.setdefault(piece["index"], []).append(piece)

    def whole(self) -> Json:
        choices = []
        for index, pieces in sorted(self._pieces.items()):
            scored = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
            logprobs = {key: [item for each in scored for item in each[key]] for key in scored[0]} if scored else None
            ending = {key: pieces[-1][key] for key in ("finish_reason", "stop_reason")}
            choices.append({"index": index, **self._join(pieces), "logprobs": logprobs, **ending})
        return {**self._head, "object": self.kind, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self._requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    @abstractmethod
    def _content(self, index: int, event: TokenEvent) -> Json: ...

    @abstractmethod
    def _join(self, pieces: list[Json]) -> Json: ...


class CompletionReply(ChoiceReply):
    kind = chunk_kind = "text_completion"

    def __init__(self, name: str, model: str, requests: Sequence[Request], echoes: Sequence[Echo] | None) -> None:
        super().__init__(name, model, requests)
        self._echoes = echoes
        self._sent: Counter[int] = Counter()  # characters, by choice
        self._held: dict[int, list[Scored]] = {}

    def _content(self, index: int, event: TokenEvent) -> Json:
        echo = self._echoes[index // self._n] if self._echoes else Echo("", b"", [])
        leads = bool(self._echoes) and event.index == 0
        text = echo.text + event.text if leads else event.text
        if self._requests[0].params.logprobs is None:
            return {"text": text, "logprobs": None}
        scored = self._held.pop(index, [])
        if leads:  # nothing predicts the first token
            scored.append(Scored(_spelled(echo.first_token), None, None, 0))
            scored += map(partial(_scored, event), event.prompt_logprobs or (), echo.offsets[1:])
        scored += map(partial(_scored, event), event.logprobs, (len(echo.text) + offset for offset in event.offsets))
        self._sent[index] += len(text)
        sent = self._sent[index]
        if not event.finish_reason:  # a token waits with its text, which a stop string may yet remove
            self._held[index] = [each for each in scored if each.offset > sent]
            scored = [each for each in scored if each.offset <= sent]
        logprobs = {
            "tokens": [each.token for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [each.top for each in scored],
            "text_offset": [min(each.offset, sent) for each in scored],
        }
        return {"text": text, "logprobs": logprobs}

    def _join(self, pieces: list[Json]) -> Json:
        return {"text": "".join(piece["text"] for piece in pieces)}


class ChatReply(ChoiceReply):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(
        self, name: str, model: str, requests: Sequence[Request], parser: Callable[[], CallParser] | None
    ) -> None:
        """With a `parser`, the text is searched for tool calls."""
        super().__init__(name, model, requests)
        self._parsers = [parser() for _ in range(self._n)] if parser else None
        self._calls: Counter[int] = Counter()

    def _content(self, index: int, event: TokenEvent) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelling = event.spellings[token]
            return {"token": _spelled(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

        def position(each: TokenLogprobs) -> Json:
            return entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}

        text, calls = (
            self._parsers[index].feed(event.text, bool(event.finish_reason)) if self._parsers else (event.text, [])
        )
        delta: Json = {"role": "assistant", "content": text} if event.index == 0 else {"content": text}
        for call in calls:
            written = {"index": self._calls[index], "id": _call_id(), "type": "function", "function": call._asdict()}
            delta.setdefault("tool_calls", []).append(written)
            self._calls[index] += 1
        piece: Json = {
            "delta": delta,
            "logprobs": {"content": list(map(position, event.logprobs))} if event.logprobs else None,
        }
        return piece | ({"finish_reason": "tool_calls"} if self._calls[index] and event.finish_reason == "stop" else {})

    def _join(self, pieces: list[Json]) -> Json:
        content = "".join(piece["delta"]["content"] for piece in pieces)
        streamed = [call for piece in pieces for call in piece["delta"].get("tool_calls", ())]
        calls = [{key: call[key] for key in ("id", "type", "function")} for call in streamed]
        return {
            "message": {"role": "assistant"}
            | ({"content": content or None, "tool_calls": calls} if calls else {"content": content})
        }


def _call_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


def _spelled(token: bytes) -> str:
    """Part of a character is written as OpenAI does, so that different tokens stay different keys."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _scored(event: TokenEvent, position: TokenLogprobs, offset: int) -> Scored:
    pairs = (*position.top, (position.token, position.logprob))
    top = {_spelled(event.spellings[token]): _finite(logprob) for token, logprob in pairs}
    return Scored(_spelled(event.spellings[position.token]), _finite(position.logprob), top, offset)


def _finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB) if not math.isnan(logprob) else LOWEST_LOGPROB
