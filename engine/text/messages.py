"""Puts a conversation, however a client wrote it, into the one form that chat templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.json_text import SURROGATE, quoted
from kvferry.engine.text.tool_use import INPUT

Message = Mapping[str, Any]
# OpenAI's newer and older names for two roles. Open models' templates don't know them.
ROLES = {"developer": "system", "function": "tool"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients send any of them, and templates read any


def normalized(message: Message) -> Message:
    """The message with its content as a string, and each call's arguments as an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest('Each message needs a role, as in {"role": "user", "content": "Hello"}.', "messages")
    if message.get("audio"):
        raise InvalidRequest("A message has audio, but kvferry serves text only. Give its transcript.", "messages")
    # Templates test whether a message has `tool_calls`, not whether there are any.
    plain = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    plain["role"] = ROLES.get(message["role"], message["role"])
    plain["content"] = _text(message.get("content") or message.get("refusal") or "")
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        plain |= dict.fromkeys(REASONING_KEYS, _text(reasoning))
    older = [{"function": message["function_call"]}] if message.get("function_call") else []
    if calls := message.get("tool_calls") or older:
        plain["tool_calls"] = [_call(call) for call in calls]
    return plain


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            kind = str(part.get("type") if isinstance(part, Mapping) else type(part).__name__)[:100]
            raise InvalidRequest(
                f"A message has a part of type '{kind}', but kvferry serves text only, whatever the model. "
                "Remove that part, or give it as text.",
                "messages",
            )
    return "\n".join(texts)


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {INPUT: custom.get("input") or ""}}
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidRequest('Write each tool call as {"function": {"name": ..., "arguments": ...}}.', "messages")
    written = {"name": function["name"], "arguments": _arguments(function.get("arguments"))}
    return {"id": call.get("id") or "", "type": "function", "function": written}


def _arguments(given: Any) -> Mapping[str, Any]:
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            read = json.loads(given.strip() or "{}")
            # A model may have escaped half of a character, which no prompt can hold.
            given = given if "\\u" in given and SURROGATE.search(quoted(read)) else read
    if isinstance(given, Mapping):
        return given
    # A model may have written something else, and many templates can only list an object's members.
    return {} if given is None else {"arguments": given}
