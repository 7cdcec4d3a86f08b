"""Writes a reply's deltas as a message, whole or as events, and a refusal as an error."""

from contextlib import suppress

from pydantic_core import from_json

from kvferry.deployments.processing.reply import Delta, Reply
from kvferry.deployments.protocols.anthropic.blocks import signature
from kvferry.deployments.protocols.anthropic.schema import MessagesBody
from kvferry.deployments.protocols.bodies import Json
from kvferry.deployments.refusals import Refusal
from kvferry.engine.text.parts import CallStart, Part, Reasoning, Text

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each type of block, the type of its deltas and their field.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def error_body(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
    # Claude Code knows by these words that it has to compact the conversation.
    lead = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": lead + refusal.message}}


class MessageWriter:
    """Each method returns the events that are due. The whole message is made of what they held."""

    def __init__(self, body: MessagesBody, reply: Reply) -> None:
        self._reply = reply
        # A client that didn't ask for thinking expects its text in the first block, but some models always think.
        self._hides_thinking = body.thinking.type == "disabled"
        self._omits_thinking = body.thinking.display == "omitted"
        self._is_cut_by_context = (reply.params.max_tokens or 0) < body.max_tokens
        self._started = False
        self._content: list[Json] = []  # the blocks that have ended
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open block
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def ping(self) -> list[Json]:
        return [*self._start(), {"type": "ping"}]

    def write(self, delta: Delta) -> list[Json]:
        events = self._start()
        for part in delta.parts:
            if not (self._hides_thinking and isinstance(part, Reasoning)):
                events += self._add(part)
        if delta.finish_reason:
            self._ending = self._ending_of(delta)
            events += self._end_block(is_cut=delta.finish_reason != "tool_calls")
            events.append({"type": "message_delta", "delta": self._ending, "usage": self._usage()})
            events.append({"type": "message_stop"})
        return events

    def message(self) -> Json:
        head = {"id": f"msg_{self._reply.name}", "type": "message", "role": "assistant", "model": self._reply.model}
        return head | {"content": list(self._content), **self._ending, "usage": self._usage()}

    def _start(self) -> list[Json]:
        """It waits for the first token or ping, since only a token tells how much of the prompt was cached."""
        if self._started:
            return []
        self._started = True
        return [{"type": "message_start", "message": self.message()}]

    def _add(self, part: Part) -> list[Json]:
        if isinstance(part, CallStart):
            return self._begin_block({"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": {}})
        kind = "text" if isinstance(part, Text) else "thinking" if isinstance(part, Reasoning) else "tool_use"
        events = []
        if self._open is None or self._open["type"] != kind:
            events = self._begin_block({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._pieces.append(part.text)
        if not (kind == "thinking" and self._omits_thinking):
            events.append(self._delta(*DELTAS[kind], part.text))
        return events

    def _delta(self, kind: str, field: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._content), "delta": {"type": kind, field: text}}

    def _begin_block(self, block: Json) -> list[Json]:
        events = self._end_block()
        self._open = block
        return [*events, {"type": "content_block_start", "index": len(self._content), "content_block": block}]

    def _end_block(self, is_cut: bool = False) -> list[Json]:
        if self._open is None:
            return []
        block, text, events = dict(self._open), "".join(self._pieces), []
        if block["type"] == "tool_use":
            block["input"] = _arguments(text, is_cut)
        elif block["type"] == "text":
            block["text"] = text
        else:
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": signature(omitted)}
            events.append(self._delta("signature_delta", "signature", block["signature"]))
        events.append({"type": "content_block_stop", "index": len(self._content)})
        self._content.append(block)
        self._open, self._pieces = None, []
        return events

    def _ending_of(self, delta: Delta) -> Json:
        if isinstance(delta.event.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.event.stop_reason}
        length = "model_context_window_exceeded" if self._is_cut_by_context else "max_tokens"
        reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": length}[delta.finish_reason or "stop"]
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


def _arguments(text: str, is_cut: bool) -> Json:
    """The input has to be an object. Text that isn't one is wrapped, so that no tool takes it for valid input."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(text or "{}", allow_inf_nan=False, allow_partial=is_cut), dict):
            return arguments
    return {"INVALID_JSON": text}
