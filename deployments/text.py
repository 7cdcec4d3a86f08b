"""The Tokenizer and Detokenizer deployments: shells over the classes that `LLM` uses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.messages import Closed, Moved, Notice, Opened
from kvferry.cluster.tasks import spawn
from kvferry.deployments.logs import log_to_stderr
from kvferry.engine.errors import EngineFailure, InvalidRequest
from kvferry.engine.models.source import ModelSource
from kvferry.engine.request import TokenEvent
from kvferry.engine.text.detokenizer import Detokenizer
from kvferry.engine.text.tokenizer import Message, Tokenizer

T = TypeVar("T")

INLINE_SIZE = 8192  # characters or tokens; more are handled in a thread, so that other streams go on
FIND_ATTEMPTS = 20  # a new replica reaches each process's router at its own time


class TokenizerDeployment:
    """Bad input comes back as a value: Serve would log a raised error with its traceback."""

    def __init__(self, source: ModelSource, chat_template: str | None, max_model_len: int) -> None:
        log_to_stderr()
        self._tokenizer = Tokenizer(source, chat_template)
        self._max_model_len = max_model_len
        self._most_characters = max_model_len * self._tokenizer.longest_token

    async def ping(self) -> None:
        pass

    async def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]] | InvalidRequest:
        try:
            return await _sized(
                sum(map(len, texts)), lambda: [self._encode(text, add_special_tokens) for text in texts]
            )
        except InvalidRequest as error:
            return error

    async def encode_chat(self, messages: list[Message], options: dict[str, Any]) -> list[list[int]] | InvalidRequest:
        try:
            text = await _sized(len(messages) * 100, lambda: self._tokenizer.render(messages, **options))
        except InvalidRequest as error:
            return error
        return await self.encode([text], add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._most_characters:
            raise InvalidRequest(
                f"The maximum context length is {self._max_model_len} tokens, but this text of {len(text)} characters "
                f"has at least {-(-len(text) // self._tokenizer.longest_token)}. Shorten it.",
                "prompt",
                "context_length_exceeded",
            )
        return self._tokenizer.encode(text, add_special_tokens)


class DetokenizerDeployment:
    def __init__(self, source: ModelSource, engines: Mapping[str, DeploymentHandle[Any]]) -> None:
        log_to_stderr()
        self._tokenizer, self._engines = Tokenizer(source), engines

    async def ping(self) -> None:
        pass

    async def decode(self, prompts: list[list[int]]) -> list[tuple[str, bytes]]:
        """Each one's text, and its first token's spelling."""
        tokenizer = self._tokenizer
        return await _sized(
            sum(map(len, prompts)),
            lambda: [(tokenizer.decode(ids), tokenizer.spelling(ids[0]) if ids else b"") for ids in prompts],
        )

    async def stream(
        self, pool: str, replica: str, address: str, channel: str
    ) -> AsyncIterator[list[TokenEvent | Moved]]:
        """A channel's notices with their text. All its state lives here, and a new stream rebuilds it."""
        detokenizer = Detokenizer(self._tokenizer)
        for _ in range(FIND_ATTEMPTS):
            found = True
            messages: Any = self._engines[pool].options(stream=True).stream.remote(channel, replica=replica)
            async for notices in messages:
                found = notices is not None
                if passed := _add_text(detokenizer, notices or [], address):
                    yield passed
            if found:
                return
            await asyncio.sleep(0.05)
        raise EngineFailure(f"Replica {replica} has left its pool.")


def _add_text(detokenizer: Detokenizer, notices: list[Notice], address: str) -> list[TokenEvent | Moved]:
    passed: list[TokenEvent | Moved] = []
    stopped = []
    for notice in notices:
        if isinstance(notice, Opened):
            detokenizer.open(notice.request)
        elif isinstance(notice, Closed | Moved):
            detokenizer.close(notice.request_id)
            passed += [notice] if isinstance(notice, Moved) else []
        elif detokenizer.process(notice):
            passed.append(notice)
            if isinstance(notice.stop_reason, str):
                stopped.append((notice.request_id, notice.choice))
    if stopped:
        spawn(dock.tell(address, "abort", targets=stopped))
    return passed


async def _sized(size: int, work: Callable[[], T]) -> T:
    return work() if size <= INLINE_SIZE else await asyncio.to_thread(work)
