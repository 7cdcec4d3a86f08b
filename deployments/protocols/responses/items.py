"""The items of a conversation, and the chat messages that they become."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kvferry.deployments.protocols.bodies import Json, known_type, text_as
from kvferry.deployments.protocols.responses.tools import Tools, flat_name

KNOWN_ITEMS = "Give messages, reasoning, and calls of functions or custom tools with their outputs"


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


AnyPart = TextPart | RefusalPart
Part = Annotated[AnyPart, Field(discriminator="type"), known_type(AnyPart, "kvferry serves only text. Give text")]
Parts = Annotated[list[Part], Field(fail_fast=True), text_as(lambda text: {"type": "text", "text": text}, Part)]


class BaseItem(BaseModel):
    id: str | None = None

    def listed(self) -> Json:
        """As the API lists it, and as it is stored."""
        return self.model_dump(exclude_none=True) | {"status": "completed"}


class Message(BaseItem):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def listed(self) -> Json:
        kind = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return super().listed() | {"content": [kind | {"text": part.text} for part in self.content]}


class Reasoning(BaseItem):
    type: Literal["reasoning"]
    summary: Parts = Field(default=[])
    content: Parts | None = None


class Call(BaseItem):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str = ""

    def tool_call(self) -> Json:
        function = {"name": flat_name(self.namespace, self.name), "arguments": self.arguments}
        return {"id": self.call_id, "function": function}


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str = ""

    def tool_call(self) -> Json:
        return {"id": self.call_id, "custom": {"name": flat_name(self.namespace, self.name), "input": self.input}}


class CallOutput(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Parts

    def listed(self) -> Json:
        return super().listed() | {"output": _text(self.output)}


class AdditionalTools(BaseItem):
    type: Literal["additional_tools"]
    role: str = "developer"
    tools: Tools


class Reference(BaseItem):
    """To an item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _implied_type(item: Json) -> str:
    return "item_reference" if "id" in item and "role" not in item else "message"


AnyItem = Message | Reasoning | FunctionCall | CustomCall | CallOutput | AdditionalTools | Reference
Item = Annotated[AnyItem, Field(discriminator="type"), known_type(AnyItem, KNOWN_ITEMS, _implied_type)]
Items = Annotated[list[Item], Field(fail_fast=True), text_as(lambda text: {"role": "user", "content": text}, Item)]


def chat_messages(instructions: str | None, items: Iterable[AnyItem]) -> list[Json]:
    """The reasoning, text and calls of one reply are several items, and one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    said = (item for item in items if not isinstance(item, AdditionalTools))
    for is_reply, group in groupby(said, _is_assistants):
        if is_reply:
            messages += _reply(list(group))
            continue
        for item in group:
            if isinstance(item, CallOutput):
                messages.append({"role": "tool", "tool_call_id": item.call_id or "", "content": _text(item.output)})
            else:
                assert isinstance(item, Message)  # references have been looked up
                messages.append({"role": item.role, "content": _text(item.content)})
    return messages


def without_oldest_turns(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]] | None:
    """Drop a quarter of the turns, and keep the instructions among them. None if only one turn is left."""
    starts = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    cut = starts[max(1, len(starts) // 4)]
    return [message for message in messages[:cut] if message["role"] in ("system", "developer")] + list(messages[cut:])


def _is_assistants(item: AnyItem) -> bool:
    return isinstance(item, Reasoning | Call) or (isinstance(item, Message) and item.role == "assistant")


def _reply(items: list[AnyItem]) -> list[Json]:
    """No message for items that hold nothing, such as reasoning that another server encrypted."""
    thoughts = [_text(item.content or item.summary) for item in items if isinstance(item, Reasoning)]
    fields = {
        "content": "\n\n".join(_text(item.content) for item in items if isinstance(item, Message)),
        "reasoning": "\n\n".join(filter(None, thoughts)),
        "tool_calls": [item.tool_call() for item in items if isinstance(item, FunctionCall | CustomCall)],
    }
    given = {key: value for key, value in fields.items() if value}
    is_said = given or any(isinstance(item, Message) for item in items)
    return [{"role": "assistant", "content": ""} | given] if is_said else []


def _text(parts: list[AnyPart]) -> str:
    return "\n".join(part.text for part in parts)
