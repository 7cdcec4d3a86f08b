"""A conversation as a client of each protocol sends it, and reads its replies."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Conversation(ABC):
    path: str
    token_mark: bytes  # first seen in a stream when its first token comes

    def __init__(self, system: str) -> None:
        self.system = system
        self.messages: list[Json] = []

    def ask(self, text: str, output_tokens: int) -> Json:
        """The body of the next turn."""
        self.messages.append({"role": "user", "content": text})
        return self._body(output_tokens) | {"temperature": 0, "ignore_eos": True}

    def hear(self, events: list[Json]) -> Usage:
        text, usage = self._read(events)
        self.messages.append({"role": "assistant", "content": text})
        return usage

    @abstractmethod
    def _body(self, output_tokens: int) -> Json: ...

    @abstractmethod
    def _read(self, events: list[Json]) -> tuple[str, Usage]: ...


class Chat(Conversation):
    path, token_mark = "/v1/chat/completions", b'"delta"'

    def _body(self, output_tokens: int) -> Json:
        messages = [{"role": "system", "content": self.system}, *self.messages]
        return {"messages": messages, "max_tokens": output_tokens, "stream_options": {"include_usage": True}}

    def _read(self, events: list[Json]) -> tuple[str, Usage]:
        text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        usage = events[-1]["usage"]
        return text, Usage(
            usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
        )


class Responses(Conversation):
    """It goes on from the stored response, so the store's time is in the figure."""

    path, token_mark = "/v1/responses", b'.delta"'
    _previous: str | None = None

    def _body(self, output_tokens: int) -> Json:
        body = {"instructions": self.system, "input": self.messages[-1:], "max_output_tokens": output_tokens}
        return body | {"previous_response_id": self._previous}

    def _read(self, events: list[Json]) -> tuple[str, Usage]:
        self._previous, usage = events[-1]["response"]["id"], events[-1]["response"]["usage"]
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        return text, Usage(
            usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
        )


class Messages(Conversation):
    """Its system prompt starts with a line that changes, as Claude Code's does."""

    path, token_mark = "/v1/messages", b'_delta"'

    def _body(self, output_tokens: int) -> Json:
        billing = f"x-anthropic-billing-header: cc_version=0; cch={secrets.token_hex(3)};"
        system = [{"type": "text", "text": text} for text in (billing, self.system)]
        # Chat completions leave thinking to the template, which most often turns it on.
        thinking = {"type": "adaptive"}
        return {"system": system, "messages": list(self.messages), "max_tokens": output_tokens, "thinking": thinking}

    def _read(self, events: list[Json]) -> tuple[str, Usage]:
        text = "".join(event["delta"].get("text", "") for event in events if event["type"] == "content_block_delta")
        usage = events[0]["message"]["usage"] | events[-2]["usage"]
        cached = usage["cache_read_input_tokens"]
        return text, Usage(usage["input_tokens"] + cached, cached, usage["output_tokens"])


PROTOCOLS: dict[str, type[Conversation]] = {"chat": Chat, "responses": Responses, "messages": Messages}
