"""The Tokenizer and Detokenizer deployments: shells over the classes that `LLM` uses."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.messages import Closed, Moved, Notice, Opened
from kvferry.cluster.tasks import spawn
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.text_work import TextSpec, TextWork
from kvferry.engine.errors import EngineFailure, InvalidRequest
from kvferry.engine.request import TokenEvent
from kvferry.engine.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from kvferry.engine.text.tokenizer import Tokenizer

FIND_ATTEMPTS = 20  # a new replica reaches each process's router at its own time


class TokenizerDeployment:
    def __init__(self, spec: TextSpec) -> None:
        log_to_stderr()
        self._work = TextWork(spec, _load_tokenizer(spec))
        self._compilers = ThreadPoolExecutor(4)  # apart, so that costly grammars keep no text waiting

    async def ping(self) -> None:
        pass

    async def call(self, method: str, *arguments: Any) -> Any:
        """A `TextWork` method. Bad input comes back as a value: Serve would log a raised error with its traceback."""
        threads = self._compilers if method == "grammar" else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, getattr(self._work, method), *arguments)
        except InvalidRequest as error:
            return error


class DetokenizerDeployment(TokenizerDeployment):
    def __init__(self, spec: TextSpec, engines: Mapping[str, DeploymentHandle[Any]]) -> None:
        super().__init__(spec)
        self._engines = engines

    async def stream(
        self, pool: str, replica: str, address: str, channel: str
    ) -> AsyncIterator[list[TokenEvent | Moved]]:
        """A channel's notices with their text. All its state lives here, and a new stream rebuilds it."""
        detokenizer = Detokenizer(self._work.tokenizer)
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


def _load_tokenizer(spec: TextSpec) -> "Tokenizer":
    """With torch hidden from transformers, which halves the time and takes a third of the memory."""
    if hidden := "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from kvferry.engine.text.tokenizer import Tokenizer

        return Tokenizer(spec.source, spec.chat_template)
    finally:
        if hidden:
            del sys.modules["torch"]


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
