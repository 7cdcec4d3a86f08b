"""The Tokenizer deployment."""

import sys

from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.offloading import SWITCH_SECONDS
from kvferry.deployments.processing.lanes import Lanes
from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.processing.text import Encoded, TextProcessor, load_tokenizer
from kvferry.engine.errors import InvalidRequest


class TokenizerDeployment:
    async def __init__(self, model: ServedModel) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._heartbeat = start_heartbeat("a tokenizer")
        self._text = TextProcessor(model, load_tokenizer(model))
        self._lanes = Lanes()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._heartbeat.follow_loop()

    async def ping(self) -> Contact:
        return self._heartbeat.contact

    async def encode(self, request: InferenceRequest) -> Encoded | InvalidRequest:
        """Bad input comes back as a value: Serve would log a raised error with its traceback."""
        try:
            return await self._lanes.run(self._text.encode, request)
        except InvalidRequest as error:
            return error
