"""Writes a reply's deltas as OpenAI's objects, whole or in chunks."""

import base64
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kvferry.deployments.processing.reply import Delta, Echo, Reply
from kvferry.deployments.protocols.openai.schema import ChatBody, CompletionBody, EmbeddingBody
from kvferry.engine.outputs import floats
from kvferry.engine.request import TokenEvent, TokenLogprobs
from kvferry.engine.text.parts import CallStart, Part, Reasoning, Text, joined

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
INPUTS = {"function": "arguments", "custom": "input"}  # the field for what each kind of tool is given


class Scored(NamedTuple):
    """A token in a completion's logprobs."""

    token: str
    logprob: float | None
    top: Json | None
    offset: int


class EmbeddingWriter:
    def __init__(self, reply: Reply, as_base64: bool) -> None:
        self.reply, self._as_base64 = reply, as_base64
        self._vectors: dict[int, str | list[float]] = {}

    def collect(self, delta: Delta) -> None:
        raw = delta.event.embedding
        assert raw
        self._vectors[delta.choice] = base64.b64encode(raw).decode() if self._as_base64 else floats(raw)

    def whole(self) -> Json:
        data = [{"object": "embedding", "index": n, "embedding": each} for n, each in sorted(self._vectors.items())]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.reply.prompt_tokens)
        return {"object": "list", "model": self.reply.model, "data": data, "usage": usage}


class ChoiceWriter(ABC):
    """The unstreamed reply is the streamed pieces joined, so the two can't differ."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, reply: Reply, token_ids: bool, created: int) -> None:
        self.reply, self._token_ids = reply, token_ids
        self._head = {"id": f"{self.id_prefix}-{reply.name}", "created": created, "model": reply.model}
        self._pieces: dict[int, list[Json]] = {}

    def piece(self, delta: Delta) -> Json:
        """One delta as a streamed choice."""
        ending = {"stop_reason": delta.event.stop_reason} if delta.finish_reason else {}
        ids = {"token_ids": delta.event.token_ids} if self._token_ids else {}
        return {"index": delta.choice, "finish_reason": delta.finish_reason, **ending, **ids, **self._content(delta)}

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices, **more}

    def collect(self, delta: Delta) -> None:
        self._pieces.setdefault(delta.choice, []).append(self.piece(delta))

    def whole(self) -> Json:
        choices = []
        for index, pieces in sorted(self._pieces.items()):
            scored = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
            logprobs = {key: [item for each in scored for item in each[key]] for key in scored[0]} if scored else None
            ending = {key: pieces[-1][key] for key in ("finish_reason", "stop_reason")}
            ids = {"token_ids": [token for piece in pieces for token in piece["token_ids"]]} if self._token_ids else {}
            choices.append({"index": index, **self._join(pieces), "logprobs": logprobs, **ending, **ids})
        return {**self._head, "object": self.kind, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        reply = self.reply
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        }

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _join(self, pieces: list[Json]) -> Json: ...


class CompletionWriter(ChoiceWriter):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, reply: Reply, token_ids: bool, created: int) -> None:
        super().__init__(reply, token_ids, created)
        self._sent: Counter[int] = Counter()  # characters, by choice
        self._held: dict[int, list[Scored]] = {}

    def piece(self, delta: Delta) -> Json:
        piece = super().piece(delta)
        if self._token_ids and delta.event.index == 0:
            piece["prompt_token_ids"] = self.reply.requests[delta.choice // self.reply.params.n].prompt
        return piece

    def _content(self, delta: Delta) -> Json:
        index, event, echoes = delta.choice, delta.event, self.reply.echoes
        echo = echoes[index // self.reply.params.n] if echoes else Echo("", b"", [])
        leads = bool(echoes) and event.index == 0
        text = echo.text + delta.text if leads else delta.text
        if self.reply.params.logprobs is None:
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
        ids = {"prompt_token_ids": pieces[0]["prompt_token_ids"]} if self._token_ids else {}
        return {"text": "".join(piece["text"] for piece in pieces), **ids}


class ChatWriter(ChoiceWriter):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, reply: Reply, token_ids: bool, created: int) -> None:
        super().__init__(reply, token_ids, created)
        self._kinds: dict[int, str] = {}  # of each choice's last call
        self._parts: dict[int, list[Part]] = {}

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        if self._token_ids and choices and "role" in choices[0]["delta"]:
            more["prompt_token_ids"] = self.reply.requests[0].prompt
        return super().chunk(choices, **more)

    def whole(self) -> Json:
        return super().whole() | ({"prompt_token_ids": self.reply.requests[0].prompt} if self._token_ids else {})

    def _content(self, delta: Delta) -> Json:
        event = delta.event

        def entry(token: int, logprob: float) -> Json:
            spelling = event.spellings[token]
            return {"token": _spelled(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

        def position(each: TokenLogprobs) -> Json:
            return entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}

        message: Json = {"role": "assistant", "content": ""} if event.index == 0 else {"content": ""}
        self._write_parts(message, delta.choice, delta.parts)
        logprobs = {"content": list(map(position, event.logprobs))} if event.logprobs else None
        return {"delta": message, "logprobs": logprobs}

    def _write_parts(self, message: Json, choice: int, parts: Sequence[Part]) -> None:
        for part in parts:
            if isinstance(part, Text):
                message["content"] = message.get("content", "") + part.text
            elif isinstance(part, Reasoning):  # clients read one name or the other
                message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + part.text
            elif isinstance(part, CallStart):
                kind = self._kinds[choice] = "custom" if part.custom else "function"
                call = {"index": part.number, "id": part.id, "type": kind, kind: {"name": part.name, INPUTS[kind]: ""}}
                message.setdefault("tool_calls", []).append(call)
            else:
                kind = self._kinds[choice]
                calls = message.setdefault("tool_calls", [{"index": part.number, kind: {}}])
                calls[-1][kind][INPUTS[kind]] = part.text

    def collect(self, delta: Delta) -> None:
        super().collect(delta)
        self._parts.setdefault(delta.choice, []).extend(delta.parts)

    def _join(self, pieces: list[Json]) -> Json:
        message: Json = {"role": "assistant"}
        self._write_parts(message, pieces[0]["index"], joined(self._parts[pieces[0]["index"]]))
        message.setdefault("content", None if "tool_calls" in message else "")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message}


def writer_for(body: CompletionBody | ChatBody | EmbeddingBody, reply: Reply) -> EmbeddingWriter | ChoiceWriter:
    if isinstance(body, EmbeddingBody):
        return EmbeddingWriter(reply, body.encoding_format == "base64")
    return choice_writer(body, reply, int(time.time()))


def choice_writer(body: CompletionBody | ChatBody, reply: Reply, created: int) -> ChoiceWriter:
    return (ChatWriter if isinstance(body, ChatBody) else CompletionWriter)(reply, body.return_token_ids, created)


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
