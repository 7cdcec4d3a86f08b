"""Turns prompts and conversations into token ids, and ids back into text."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import get_json_schema

from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.loading.embedding import EmbeddingConfig
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.request import context_overflow
from kvferry.engine.text.chat_template import ChatTemplate
from kvferry.engine.text.messages import Message, normalized
from kvferry.engine.text.tools import FORMATS, format_of

# Byte-level BPE writes each byte as a character: the printable ones as themselves, the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, source: ModelSource, chat_template: str | None = None) -> None:
        folder = source.folder()
        # Without its files, transformers would make an empty tokenizer of the model's family.
        if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.json")):
            raise source.lacks(
                f"'{source.model}' has no tokenizer.json, tokenizer.model or vocab.json. Add its tokenizer's files."
            )
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each tokenizer library has error types of its own
            raise ConfigError(
                f"Can't load the tokenizer of '{source.model}': {error}. Add its files to the model."
            ) from None
        self._backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if chat_template and (problem := self._template_problem(chat_template)):
            raise ConfigError(problem)
        self._model, self._chat_template = source.model, chat_template
        self._templates = lru_cache(16)(self._choose_template)
        self._size = len(self._tokenizer)
        self._spellings: dict[int, bytes] = {}

    @property
    def pretrained(self) -> Any:
        """The object of transformers."""
        return self._tokenizer

    @property
    def eos_ids(self) -> frozenset[int]:
        return frozenset({self._tokenizer.eos_token_id} - {None})

    @property
    def template(self) -> str:
        """The chat template's text, or that of all of them if the model has several."""
        named = self._tokenizer.chat_template
        if isinstance(named, dict):
            return str(named.get(self._chat_template, self._chat_template) or "\n".join(named.values()))
        return str(self._chat_template or named or "")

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

    def bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """The tokens of each word, both with and without a space before it."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        runs = (tuple(self.encode(text, add_special_tokens=False)) for text in texts)
        return tuple(dict.fromkeys(filter(None, runs)))

    def truncation(self, config: EmbeddingConfig, context: int) -> int | None:
        """The tokens to which an embedding model cuts a text. A smaller `context` refuses a long text instead."""
        usual = self._tokenizer.model_max_length
        limit = config.max_tokens or min(usual, config.positions or usual)
        return limit if config.truncates and limit <= context else None

    def encode_for_embedding(
        self, text: str, config: EmbeddingConfig, context: int, add_special_tokens: bool = True, kept: int | None = None
    ) -> list[int]:
        """Encode a text as sentence-transformers does for this model, cut to `kept` tokens if that is fewer."""
        limit = min(filter(None, (self.truncation(config, context), kept)), default=None)
        prompt = config.prompt
        keeps_end = self._tokenizer.truncation_side == "left"
        if limit:  # the rest can't matter, and would take long to encode
            characters = 2 * limit * self.longest_token
            text = text[-characters:] if keeps_end else text[:characters]
        if config.lower_case:
            prompt, text = prompt.lower(), text.lower()
        if config.as_chat:
            messages = [{"role": "system", "content": prompt}] * bool(prompt) + [{"role": "user", "content": text}]
            ids = self.encode(self.render(messages, add_generation_prompt=False), add_special_tokens=False)
        else:
            ids = self.encode(prompt + text, add_special_tokens)
        if not limit or len(ids) <= limit:
            return ids
        if config.as_chat:
            raise context_overflow(limit, "the text to embed has more. Shorten it.", "input")
        added = self._tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        if keeps_end:
            opening = added.index(0) if add_special_tokens else 0
            return ids[:opening] + ids[len(ids) - limit + opening :]
        closing = added[::-1].index(0) if add_special_tokens else 0  # these stay, since `last` pooling reads them
        return ids[: max(0, limit - closing)] + ids[len(ids) - closing :]

    def offsets(self, text: str, add_special_tokens: bool) -> list[int] | None:
        """Where each token of the text starts in it. None if this tokenizer can't tell."""
        if self._backend is None:
            return None
        spans = self._tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
        offsets, covered = [], 0
        for start, end in spans["offset_mapping"]:
            # A span may leave out its leading space, or share a character with the one before. An added token has none.
            offsets.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return offsets

    def render(self, messages: Sequence[Message], chat_template: str | None = None, **options: Any) -> str:
        """Apply the chat template. Encode the result without special tokens: the template writes its own."""
        own = chat_template or self._chat_template
        if not (own or self._tokenizer.chat_template):
            raise InvalidRequest(
                "This model has no chat template. Send a plain prompt, or set chat_template.", "messages"
            )
        if not messages:
            raise InvalidRequest("There are no messages. Give at least one.", "messages")
        tools = [get_json_schema(tool) if callable(tool) else tool for tool in options.pop("tools", None) or ()]
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        return self._templates(own, bool(tools)).apply([normalized(message) for message in messages], tools, **options)

    def _choose_template(self, own: str | None, with_tools: bool) -> ChatTemplate:
        """A model may have several templates by name, such as one for requests with tools."""
        if own and (problem := self._template_problem(own)):
            raise InvalidRequest(problem, "chat_template")
        try:
            template = self._tokenizer.get_chat_template(own, [] if with_tools else None)
        except ValueError:
            names = ", ".join(self._tokenizer.chat_template)
            raise InvalidRequest(f"This model has no default chat template. Set chat_template to: {names}.") from None

        def render(messages: Sequence[Message], **options: Any) -> str:
            try:
                text = self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
            except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                raise InvalidRequest(f"The model's chat template refused the messages: {error}", "messages") from None
            return str(text)

        name = "The template in chat_template" if own else f"The chat template of '{self._model}'"
        return ChatTemplate(render, name, with_tools, FORMATS[format_of(template) or "hermes"])

    def _template_problem(self, given: str) -> str | None:
        """A file's name would be a valid template, and would become every prompt."""
        named = self._tokenizer.chat_template
        if "{{" in given or "{%" in given or (isinstance(named, dict) and given in named):
            return None
        return f"chat_template is '{given[:100]}', which has no Jinja in it. Give the template's text, not its file."

    def is_text(self, token: int) -> bool:
        """False for an id that only pads the model's vocabulary."""
        return self._backend.id_to_token(token) is not None if self._backend else token < self._size

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder() if self._backend else self._tokenizer.added_tokens_decoder
        return {token: each.content for token, each in added.items() if each.special}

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
