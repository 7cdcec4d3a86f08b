"""Turns prompts and conversations into token ids, and ids back into text."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
from transformers import AutoTokenizer

from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.models.source import ModelSource
from kvferry.engine.text.tools import Message, spell_out

# Byte-level BPE writes each byte as a character: the printable ones as themselves, the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, source: ModelSource, chat_template: str | None = None) -> None:
        folder = source.folder()
        try:
            # Without its files, transformers would make an empty tokenizer of the model's family.
            if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.json")):
                raise FileNotFoundError("it has no tokenizer.json, tokenizer.model or vocab.json")
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each tokenizer library has error types of its own
            raise ConfigError(
                f"Can't load the tokenizer of '{source.model}': {error}. Add its files to the model."
            ) from None
        self._backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self._chat_template = chat_template
        self._size = len(self._tokenizer)
        self._spellings: dict[int, bytes] = {}

    @property
    def eos_ids(self) -> frozenset[int]:
        return frozenset({self._tokenizer.eos_token_id} - {None})

    @property
    def template(self) -> str:
        """The chat template's text, or that of all of them if the model has several."""
        return str(self._chat_template or self._tokenizer.chat_template or "")

    def as_json(self) -> str:
        if self._backend is None:
            raise InvalidRequest("Structured output needs a fast tokenizer. Add a tokenizer.json to the model.")
        return str(self._backend.to_str())

    @cached_property
    def longest_token(self) -> int:
        """In characters. It bounds the text that can fit a context."""
        return max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The text has a lone surrogate at character {error.start}. Send valid Unicode.", "prompt"
            ) from None
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def render(self, messages: Sequence[Message], chat_template: str | None = None, **options: Any) -> str:
        """Apply the chat template. Encode the result without special tokens: the template writes its own."""
        template = chat_template or self._chat_template
        if not (template or self._tokenizer.chat_template):
            raise InvalidRequest(
                "This model has no chat template. Send a plain prompt, or set chat_template.", "messages"
            )
        if not messages:
            raise InvalidRequest("There are no messages. Give at least one.", "messages")
        plain = [_with_plain_content(message) for message in messages]
        if not re.search(r"\btools\b", template or self.template):
            plain = spell_out(plain, options.pop("tools", None) or ())
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        try:
            return str(self._tokenizer.apply_chat_template(plain, chat_template=template, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InvalidRequest(f"The model's chat template refused the messages: {error}", "messages") from None

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if self._backend is not None:
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        known = [token for token in ids if token < self._size]  # a model's vocabulary may be padded
        return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def spelling(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. They may be part of a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        anchor = self._anchor
        text = self.decode([*anchor, token])[len(self.decode(anchor)) :]
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if single := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(single[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)


def _with_plain_content(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest('Each message needs a role, as in {"role": "user", "content": "Hello"}.', "messages")
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content}
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise InvalidRequest(
            "This model reads text only. Give content as a string, or as parts of type text.", "messages"
        )
    return {**message, "content": "\n".join(part["text"] for part in parts)}
