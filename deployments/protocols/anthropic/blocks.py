"""A request's messages and their content blocks, and the chat messages that they become."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kvferry.deployments.protocols.bodies import Json, known_type, text_as

# Claude Code starts its system prompt with this line. It changes with every request, so no prefix would ever be cached.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:[^\n]*\n*", re.MULTILINE)
SIGNATURE = "kvferry."  # omitted thinking follows it, so that the thinking comes back with the history
TEXT_ONLY = "This server takes text, tool calls and their results. Give the content as text."


def _as_block(text: str) -> Json:
    return {"type": "text", "text": text}


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


Text = Annotated[TextBlock, known_type(TextBlock, "Give a block of type text.")]
Texts = Annotated[list[Text], Field(fail_fast=True), text_as(_as_block, Text)]


class TextSource(BaseModel):
    type: Literal["text", "content"]
    data: str = ""
    content: Texts = []


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: Annotated[TextSource, known_type(TextSource, "kvferry serves only text. Give the document's text.")]
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data, _joined(self.source.content))))


class SearchResultBlock(BaseModel):
    type: Literal["search_result"]
    title: str
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return f"{self.title}\n{self.source}\n{_joined(self.content)}"


class ToolReferenceBlock(BaseModel):
    """A tool that the client's own search has found. The prompt lists it already."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


Readable = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
ResultPart = Annotated[Readable, Field(discriminator="type"), known_type(Readable, TEXT_ONLY)]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultPart], Field(fail_fast=True), text_as(_as_block, ResultPart)] | None = None
    is_error: bool | None = None

    def message(self) -> Json:
        text = "\n".join(block.text for block in self.content or ())
        return {
            "role": "tool",
            "tool_call_id": self.tool_use_id,
            "content": f"Error: {text}" if self.is_error else text,
        }


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None

    @property
    def reasoning(self) -> str:
        if not self.thinking and self.signature and self.signature.startswith(SIGNATURE):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(SIGNATURE)).decode()
        return self.thinking


def signature(omitted: str) -> str:
    return SIGNATURE + base64.b64encode(omitted.encode()).decode()


AnyBlock = Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock
Block = Annotated[AnyBlock, Field(discriminator="type"), known_type(AnyBlock, TEXT_ONLY)]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), text_as(_as_block, Block)]

    def misplaced(self) -> str | None:
        """The type of a block that this role can't have."""
        own = {"user": ToolResultBlock, "assistant": ToolUseBlock | ThinkingBlock, "system": TextBlock}[self.role]
        return next((block.type for block in self.content if not isinstance(block, Readable | own)), None)


def chat_messages(system: list[TextBlock], turns: list[Turn]) -> Iterator[Json]:
    if instructions := "\n".join(filter(None, (BILLING_LINE.sub("", block.text) for block in system))):
        yield {"role": "system", "content": instructions}
    for role, group in groupby(turns, lambda turn: turn.role):  # neighbours of one role count as one turn
        blocks = [block for turn in group for block in turn.content]
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        yield from results
        if (text := _joined(blocks)) or not results:
            yield {"role": role, "content": text}


def _assistant_message(blocks: list[AnyBlock]) -> Json:
    reasoning = "\n".join(filter(None, (block.reasoning for block in blocks if isinstance(block, ThinkingBlock))))
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    optional = {"reasoning": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": _joined(blocks)} | {key: value for key, value in optional.items() if value}


def _joined(blocks: Sequence[AnyBlock]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, Readable))
