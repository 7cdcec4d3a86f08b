"""What the ingress does, whatever the protocol."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.directory import ANSWER_SECONDS, ReplicaDirectory
from kvferry.cluster.frontends import Frontend
from kvferry.cluster.journal.client import JournalClient
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.manager_actor import ManagerSpec
from kvferry.cluster.messages import Retire
from kvferry.cluster.monitor import ClusterMonitor
from kvferry.cluster.response_store import ResponseStoreClient
from kvferry.cluster.tasks import spawn
from kvferry.deployments.access import ApiKey
from kvferry.deployments.adapters import AdapterDirectory
from kvferry.deployments.dispatch.dispatcher import Dispatcher, Events
from kvferry.deployments.dispatch.router import Router
from kvferry.deployments.offloading import offloaded
from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.processor import Processor, preparation_size
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.processing.request import InferenceRequest, Prompt
from kvferry.deployments.processing.text import Encoded
from kvferry.deployments.refusals import Unavailable
from kvferry.deployments.resuming.streams import Streams
from kvferry.deployments.telemetry.record import current_record
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import Request

TEXT_ATTEMPTS = 4


@dataclass(frozen=True)
class GatewaySpec:
    model: ServedModel
    identities: frozenset[bytes]
    manager: ManagerSpec
    # Bound deployments, which Serve turns into handles.
    tokenizer: Any
    detokenizer: Any
    engines: Mapping[str, Any]


class Gateway:
    def __init__(self, spec: GatewaySpec) -> None:
        self.model, self.key, self._settings = spec.model, ApiKey(), spec.model.settings
        self._processor = Processor(spec.model)
        self._tokenizer = Frontend("tokenizer", spec.tokenizer)
        self._detokenizer = Frontend("detokenizer", spec.detokenizer)
        self.directory = ReplicaDirectory(self._settings.pools, spec.engines, spec.manager.connect())
        router = Router(self.directory, self._detokenizer, spec.identities, self._settings.replica_wait_s)
        limits = self._settings.limits
        self.dispatcher = Dispatcher(router, limits)
        self.admission = self.dispatcher.admission
        self.recorder = Recorder(self._settings.request_log, self._settings.otlp_traces_endpoint)
        application = serve.get_replica_context().app_name
        self.response_store = ResponseStoreClient(application, limits.response_store_size, limits.response_store_s)
        self.adapters = AdapterDirectory(spec.model, f"{application}/{min(spec.identities).hex()}")
        frontends = [self._tokenizer, self._detokenizer]
        self.monitor = ClusterMonitor(self.model.name, self.directory, frontends, lambda: self.dispatcher.queued)
        journal = JournalClient.of_actor(application, spec.manager.name, limits.journal_size, limits.journal_s)
        self.streams = Streams(journal, self.resume, self.recorder, limits, self._settings.engine.seed)
        self.key.warn_if_exposed()

    async def generate(self, request: InferenceRequest) -> tuple[Reply, Events]:
        """Start a request. Pass each event to `Reply.read`. Closing the events aborts what is unfinished."""
        request = replace(request, adapter=await self.adapters.find(request.model))
        if request.is_constrained:  # measuring a large schema takes a while
            await asyncio.to_thread(self._processor.check, request)
        else:
            self._processor.check(request)
        current_record().model = request.model or self.model.name
        group = self.dispatcher.admit(len(request.prompts))
        try:
            encoded = await self._encode(request)
            prepare = partial(self._processor.prepare, request, encoded)
            reply = await offloaded(preparation_size(request, encoded), prepare)
        except BaseException:
            group.close()
            raise
        return reply, await self.dispatcher.start(group, reply.requests)

    async def resume(self, requests: Sequence[Request]) -> Events:
        """Go on with requests whose `choices` hold their tokens so far. They were admitted once, so none gets a 429."""
        current_record().model = next((each.adapter.name for each in requests if each.adapter), self.model.name)
        return await self.dispatcher.start(self.dispatcher.admit(len(requests), force=True), requests)

    async def tokenize(self, model: str | None, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        await self.adapters.find(model)
        request = InferenceRequest([prompt], add_special_tokens=add_special_tokens, only_tokenize=True)
        self._processor.check_conversation(request)
        with self.dispatcher.admit(1):
            return (await self._encode(request)).prompts[0]

    async def detokenize(self, model: str | None, tokens: Sequence[int]) -> str:
        await self.adapters.find(model)
        if len(tokens) > self.model.limits.max_model_len:
            raise self.model.limits.too_long(len(tokens), 0)
        self.model.limits.check_ids(tokens, "tokens")
        with self.dispatcher.admit(1):
            return str(await self._ask(self._detokenizer, self._detokenizer.handle.decode, list(tokens)))

    async def drain(self, name: str) -> bool:
        """False if there is no such replica."""
        await asyncio.shield(spawn(self.directory.refresh(ANSWER_SECONDS)))
        if (replica := self.directory.replicas.get(name)) is None:
            return False
        await rpc.tell(replica.status.address, Retire())
        await asyncio.shield(spawn(self.directory.refresh(ANSWER_SECONDS)))
        self.dispatcher.router.rebalance()
        return True

    async def _encode(self, request: InferenceRequest) -> Encoded:
        if not request.needs_tokenizer:
            return Encoded([prompt for prompt in request.prompts if isinstance(prompt, list)])
        start = time.monotonic()
        try:
            encoded: Encoded = await self._ask(self._tokenizer, self._tokenizer.handle.encode, request)
        finally:
            current_record().tokenizing = start, time.monotonic()
        return encoded

    async def _ask(self, frontend: Frontend, method: DeploymentHandle[Any], argument: Any) -> Any:
        """These calls change nothing, so one that a dying replica took with it is simply made again."""
        for attempt in range(TEXT_ATTEMPTS):
            try:
                async with asyncio.timeout(self._settings.replica_wait_s), frontend.interruptible():
                    answer = await method.remote(argument)
            except RayTaskError as error:  # it is alive, and would fail again
                raise RuntimeError("The tokenizer or detokenizer raised an error.") from error
            except (RayError, RayServeException):
                await asyncio.sleep(0.2 * 2**attempt)
            except TimeoutError:
                break
            else:
                if isinstance(answer, InvalidRequest):
                    raise answer
                return answer
        raise Unavailable("The tokenizer or detokenizer keeps failing. See the server's log.", 503)
