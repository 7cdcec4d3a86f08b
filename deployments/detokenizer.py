"""The Detokenizer deployment."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ray.serve.handle import DeploymentHandle

from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.cluster.messages import Abort, Closed, Moved, Notice, Opened
from kvferry.cluster.tasks import spawn
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.text import load_tokenizer
from kvferry.engine.errors import EngineFailure
from kvferry.engine.request import TokenEvent
from kvferry.engine.text.detokenizer import Detokenizer

FIND_ATTEMPTS = 20  # a new replica reaches each process's router at its own time


class DetokenizerDeployment:
    async def __init__(self, model: ServedModel, engines: Mapping[str, DeploymentHandle[Any]]) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._heartbeat = start_heartbeat("a detokenizer")
        self._tokenizer, self._engines = load_tokenizer(model), engines
        self._heartbeat.follow_loop()

    async def ping(self) -> Contact:
        return self._heartbeat.contact

    async def decode(self, tokens: list[int]) -> str:
        return await asyncio.to_thread(self._tokenizer.decode, tokens)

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
    stopped: list[tuple[str, int | None]] = []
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
        spawn(rpc.tell(address, Abort(stopped)))
    return passed
