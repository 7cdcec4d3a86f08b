"""The Tokenizer deployment."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.processing.text import Encoded, TextProcessor, load_tokenizer
from kvferry.engine.errors import InvalidRequest


class TokenizerDeployment:
    def __init__(self, model: ServedModel) -> None:
        log_to_stderr()
        self._text = TextProcessor(model, load_tokenizer(model))
        self._compilers = ThreadPoolExecutor(4)  # apart, so that costly grammars keep no text waiting

    async def ping(self) -> None:
        pass

    async def encode(self, request: InferenceRequest) -> Encoded | InvalidRequest:
        """Bad input comes back as a value: Serve would log a raised error with its traceback."""
        threads = self._compilers if request.is_constrained else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, self._text.encode, request)
        except InvalidRequest as error:
            return error
