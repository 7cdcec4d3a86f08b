"""Fits a conversation to what a chat template can write.

Templates raise on some conversations, and silently leave out parts of others. So each template is probed with small
conversations, and a real one is rewritten only where its probe was refused or lost some text.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.formats.base import CallFormat
from kvferry.engine.text.messages import REASONING_KEYS, Message

Render = Callable[..., str]  # takes messages and the template's variables, and raises `InvalidRequest`

ID_LENGTH = 9  # of a call, which Mistral's templates insist on
NO_PARAMETERS = {"type": "object", "properties": {}}
PROBE_NAME = "probe_function"
PROBE_TOOL = {"type": "function", "function": {"name": PROBE_NAME, "description": "d", "parameters": NO_PARAMETERS}}
ORDERS = {
    "plain": ["user"],
    "system": ["system", "user"],
    "later system": ["system", "system", "user", "assistant", "system", "user"],
    "repeats": ["user", "user", "assistant", "assistant", "user"],
    "greeting": ["assistant", "user"],
}


class ChatTemplate:
    """One template, for the requests that have tools or for those that don't."""

    def __init__(self, render: Render, name: str, with_tools: bool, calls: CallFormat) -> None:
        self._render, self._name, self._with_tools, self._format = render, name, with_tools, calls

    def apply(self, messages: Sequence[Message], tools: Sequence[Message], **options: Any) -> str:
        """Write normalized messages as a prompt."""
        # A template that needs variables of the request's own can't be probed.
        if "plain" in self._takes:
            text = self._fit_and_render(list(messages), tools, options)
        else:
            text = self._render(messages, **options | ({"tools": tools} if tools else {}))
        for tool in tools:
            if (name := _function(tool)["name"]) not in text:
                raise InvalidRequest(
                    f"{self._name} leaves the tool '{name}' out of this prompt. Drop tools, or set chat_template.",
                    "tools",
                )
        return text

    def _fit_and_render(self, messages: list[Message], tools: Sequence[Message], options: dict[str, Any]) -> str:
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = self._fit_calls(messages)
        if not tools:
            return self._render(self._fit_turns(messages), **options)
        if self._reads_tools:
            listed = tools if self._takes_bare_tools else [_with_every_field(tool) for tool in tools]
            return self._render(self._fit_turns(messages), tools=listed, **options)
        if write := self._tools_in_message:
            first, *rest = messages if messages[0]["role"] == "system" else [_turn("system", ""), *messages]
            return self._render(self._fit_turns([{**first, "tools": write(tools)}, *rest]), **options)
        return self._render(self._fit_turns(describe_tools(messages, tools)), **options)

    def _fit_turns(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        merged: dict[int, list[str]] = {}  # by turn. Joining them one at a time would take quadratic time
        follows_folded = False
        for message in messages:
            role, last = message["role"], fitted[-1] if fitted else {}
            merge = role == last.get("role") and "tool_calls" not in last
            folded = role == "system" and ("later system" if fitted else "system") not in self._takes
            if folded and not merge:
                message = {**message, "role": "user"}
                merge = last.get("role") == "user"
            elif not folded:
                merge = merge and role in ("user", "assistant") and (follows_folded or "repeats" not in self._takes)
            follows_folded = folded
            if merge:
                merged.setdefault(len(fitted) - 1, [last["content"]]).append(message["content"])
                fitted[-1] = {**last, **message}
                continue
            if role == "assistant" and len(fitted) == (last.get("role") == "system") and "greeting" not in self._takes:
                fitted.append(_turn("user", ""))
            elif message["role"] == "user" and last.get("role") == "tool" and not self._takes_user_after_result:
                fitted.append(_turn("assistant", ""))
            fitted.append(message)
        for number, texts in merged.items():
            fitted[number] = {**fitted[number], "content": "\n\n".join(filter(None, texts))}
        return fitted

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if self._write_arguments is None:
            return spell_out(messages, self._format)
        if not self._takes_long_ids:
            messages = [_with_short_ids(message) for message in messages]
        if not self._takes_parallel_calls:
            messages = _one_call_a_turn(messages)
        if self._puts_text_after_results:
            messages = [each for message in messages for each in _text_then_calls(message)]
        if not self._takes_text_and_reasoning:
            messages = [_text_as_reasoning(message) for message in messages]
        return [_with_arguments(message, self._write_arguments) for message in messages]

    # The probes.

    @cached_property
    def _takes(self) -> set[str]:
        """The names of the turn orders whose every text the template writes."""
        texts = {name: self._probe(_turns(*roles)) for name, roles in ORDERS.items()}
        return {name for name, text in texts.items() if all(each["content"] in text for each in _turns(*ORDERS[name]))}

    @cached_property
    def _takes_user_after_result(self) -> bool:
        return bool(self._probe([*_calls(1, self._write_arguments or dict), _turn("user", "more")]))

    @cached_property
    def _reads_tools(self) -> bool:
        return PROBE_NAME in self._probe(_turns("user"), tools=[PROBE_TOOL])

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return bool(self._probe(_turns("user"), tools=[{"type": "function", "function": {"name": PROBE_NAME}}]))

    @cached_property
    def _tools_in_message(self) -> Callable[[Any], Any] | None:
        """How to write tools for a template that reads them from the system message: as JSON text, or as a list."""
        forms: list[tuple[Callable[[Any], Any], str]] = [(_json, _json([PROBE_TOOL])), (list, PROBE_NAME)]
        for write, expected in forms:
            if expected in self._probe([{**_turn("system", "s"), "tools": write([PROBE_TOOL])}, *_turns("user")]):
                return write
        return None

    @cached_property
    def _write_arguments(self) -> Callable[[Any], Any] | None:
        """How the template wants a call's arguments: as an object, or as JSON text. None if it writes no calls."""
        for write in (dict, _json) if self._reads_tools or self._tools_in_message else ():
            text = self._probe(_calls(1, write))
            if "argument-0" in text and "result-0" in text and repr(_probe_arguments(0)) not in text:
                return write
        return None

    @cached_property
    def _takes_long_ids(self) -> bool:
        return self._keeps_calls(1, id_length=30)

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        return self._keeps_calls(2)

    @cached_property
    def _puts_text_after_results(self) -> bool:
        """Gemma 4's does, and then ends the turn, so that the model is not asked to go on."""
        text = self._probe_call_with({"content": "said-first"})
        return text.find("said-first") > text.find("result-0")

    @cached_property
    def _takes_text_and_reasoning(self) -> bool:
        return bool(self._probe_call_with(dict.fromkeys(("content", *REASONING_KEYS), "said-first")))

    def _probe_call_with(self, fields: Message) -> str:
        question, call, result = _calls(1, self._write_arguments or dict)
        return self._probe([question, {**call, **fields}, result])

    def _keeps_calls(self, count: int, id_length: int = ID_LENGTH) -> bool:
        text = self._probe(_calls(count, self._write_arguments or dict, id_length))
        return all(f"{kind}-{number}" in text for number in range(count) for kind in ("argument", "result"))

    def _probe(self, messages: list[Message], **options: Any) -> str:
        """The prompt, or nothing if the template raises."""
        usual = {"add_generation_prompt": True, "tools": [PROBE_TOOL] if self._with_tools else None}
        with suppress(InvalidRequest):
            return self._render(messages, **usual | options)
        return ""


def describe_tools(messages: list[Message], tools: Sequence[Message]) -> list[Message]:
    """For a template that knows nothing of tools: they lead the first message, with the Hermes format of a call."""
    listed = "\n".join(_json(_function(tool)) for tool in tools)
    first, *rest = [_turn("user", ""), *messages] if messages[0]["role"] == "assistant" else messages
    content = (
        f"These functions are available:\n{listed}\nTo use one, reply with:\n"
        f'<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>\n\n{first["content"]}'
    )
    return [{**first, "content": content}, *rest]


def spell_out(messages: Sequence[Message], calls: CallFormat) -> list[Message]:
    """For a template that writes no calls: the calls and their results as text."""
    plain: list[Message] = []
    for message, before in zip(messages, [{}, *messages], strict=False):
        role, content = message["role"], message["content"]
        if "tool_calls" in message:
            content = f"{content}\n{calls.write_calls([call['function'] for call in message['tool_calls']])}".lstrip()
        if role == "tool" and not calls.has_tool_role:
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            if before.get("role") == "tool":
                content = f"{plain.pop()['content']}\n{content}"
        plain.append(_without_calls(message) | _turn(role, content))
    return plain


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call gets an assistant turn of its own, followed by its result."""
    split: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and index:  # it went with the turn before it
            continue
        following = (messages[later] for later in range(index + 1, len(messages)))
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", following))
        calls = message.get("tool_calls", ())
        order = {call["id"]: number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        turns: list[Message] = [
            {**(_turn("assistant", "") if n else message), "tool_calls": [call]} for n, call in enumerate(calls)
        ]
        pairs = itertools.zip_longest(turns if calls else [message], results)
        split += [each for pair in pairs for each in pair if each]
    return split


def _text_then_calls(message: Message) -> list[Message]:
    if not ("tool_calls" in message and message["content"]):
        return [message]
    return [_without_calls(message), _turn("assistant", "") | {"tool_calls": message["tool_calls"]}]


def _text_as_reasoning(message: Message) -> Message:
    """Harmony's template writes the text beside a call as reasoning, and refuses to be given both."""
    if not ("tool_calls" in message and message.get("reasoning")):
        return message
    reasoning = "\n\n".join(filter(None, (message["reasoning"], message["content"])))
    return {**message, **dict.fromkeys(REASONING_KEYS, reasoning), "content": ""}


def _without_calls(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _with_short_ids(message: Message) -> Message:
    def short(given: object) -> str:
        text = str(given or "")
        fits = len(text) == ID_LENGTH and text.isalnum()
        return text if fits else hashlib.sha256(ascii(text).encode()).hexdigest()[:ID_LENGTH]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    return _with_calls(message, lambda call: {**call, "id": short(call["id"])})


def _with_arguments(message: Message, write: Callable[[Any], Any]) -> Message:
    def rewritten(call: Message) -> Message:
        return {**call, "function": {**call["function"], "arguments": write(call["function"]["arguments"])}}

    return _with_calls(message, rewritten)


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    return {**message, "tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def _function(tool: Message) -> Message:
    function: Message = tool.get("function", tool)
    return function


def _with_every_field(tool: Message) -> Message:
    return {**tool, "function": {"description": "", "parameters": NO_PARAMETERS, **_function(tool)}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _turns(*roles: str) -> list[Message]:
    return [_turn(role, f"turn-{number}") for number, role in enumerate(roles)]


def _probe_arguments(number: int) -> dict[str, str]:
    return {"key": f"argument-{number}"}


def _calls(count: int, write: Callable[[Any], Any], id_length: int = ID_LENGTH) -> list[Message]:
    """A question, a turn with this many calls, and their results."""
    calls, results = [], []
    for number in range(count):
        call_id, function = str(number) * id_length, {"name": PROBE_NAME, "arguments": write(_probe_arguments(number))}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_turn("tool", f"result-{number}") | {"tool_call_id": call_id})
    return [*_turns("user"), _turn("assistant", "") | {"tool_calls": calls}, *results]
