"""Ingresses and a journal in this process, on real sockets. Only the engine is a stand-in."""

import asyncio
import contextlib
import functools
import random
import socket

import grpc
import openai
import uvicorn

from kvferry.cluster.config import AppSettings
from kvferry.cluster.journal.client import JournalClient
from kvferry.cluster.journal.server import JournalServer
from kvferry.cluster.response_store import ResponseStore
from kvferry.deployments.access import ApiKey
from kvferry.deployments.dispatch.admission import Admission
from kvferry.deployments.grpc.inference_pb2_grpc import add_InferenceServicer_to_server
from kvferry.deployments.processing.processor import Processor
from kvferry.deployments.processing.text import TextProcessor
from kvferry.deployments.protocols.grpc.methods import GrpcMethods
from kvferry.deployments.protocols.http import create_app
from kvferry.deployments.protocols.openai import routes as openai_routes
from kvferry.deployments.protocols.responses import routes as responses_routes
from kvferry.deployments.resolve import describe_model
from kvferry.deployments.resuming.streams import Streams
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.engine import EngineSettings
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import TokenEvent, TokenLogprobs
from kvferry.engine.text.detokenizer import Detokenizer
from kvferry.engine.text.tokenizer import Tokenizer
from support.models import tiny_chat_model
from support.scripted import TEMPLATE, call

HOST = "127.0.0.1"


@functools.cache
def tiny_model():
    settings = AppSettings.parse({"model": str(tiny_chat_model("llama")), "chat_template": TEMPLATE})
    resolved = ResolvedConfig.of(settings.model, EngineSettings(device="cpu"))
    tokenizer = Tokenizer(resolved.tokenizer_source, TEMPLATE)
    return describe_model(settings, resolved, tokenizer, 2048), tokenizer


async def until(condition):
    async with asyncio.timeout(15):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Engine:
    """Its choices think, speak and call a tool. They advance out of step, and their tokens are grouped at random."""

    def __init__(self):
        self.running = self.runs = 0
        self.is_reproducible = True  # or else each run has other letters, as a GPU's may
        self.limit = 10**9  # tokens of a choice, at which it waits
        self.error = None  # to raise there
        self._chance = random.Random(0)

    def _script(self, request, choice, run):
        chance = random.Random(f"{request.params.seed} {choice} {0 if self.is_reproducible else run}")
        thought, said, zone = ("".join(chance.choices("abcdefgh", k=8 + choice)) for _ in range(3))
        text = f"<think>{thought}</think>{said} é€ ST{said} STOP{call('clock', zone=zone)}</s>"
        return tiny_model()[1].encode(text, False)

    async def events(self, requests, ingress):
        self.runs += 1
        detokenizer, left = Detokenizer(tiny_model()[1]), {}
        for request in requests:
            detokenizer.open(request)
            for choice, tokens in request.choices.items():
                left[request.id, choice] = request, self._script(request, choice, self.runs), len(tokens)
        self.running += 1
        try:
            yield []
            while left and not ingress.is_dead:
                await asyncio.sleep(0)
                if ready := [key for key, (*_, done) in left.items() if done < self.limit]:
                    keys = self._chance.sample(ready, self._chance.randint(1, len(ready)))
                    yield [self._advance(key, left, detokenizer) for key in keys]
                elif self.error:
                    raise self.error
                else:
                    await asyncio.sleep(0.002)
        finally:
            self.running -= 1
        if ingress.is_dead:
            await asyncio.Future()

    def _advance(self, key, left, detokenizer):
        request, script, done = left.pop(key)
        end = min(done + self._chance.choice([1, 1, 2, 7]), len(script), request.params.max_tokens, self.limit)
        event = TokenEvent(*key, done, script[done:end])
        event.finish_reason = "stop" if end == len(script) else "length" if end == request.params.max_tokens else None
        if request.params.logprobs is not None:
            event.logprobs = [TokenLogprobs(each, -each / 9, 1, [(each + 1, -0.5)]) for each in event.token_ids]
        if request.params.prompt_logprobs is not None and not done:
            event.prompt_logprobs = [TokenLogprobs(each, -1.0, 1, []) for each in request.prompt[1:]]
        if not detokenizer.process(event).finish_reason:
            left[key] = request, script, end
        return event


class Ingress(GrpcMethods):
    """It is its own gateway."""

    def __init__(self, cluster):
        self.model, tokenizer = tiny_model()
        self.gateway, self.response_store, self._cluster, self.is_dead = self, self, cluster, False
        self._processor, self._text = Processor(self.model), TextProcessor(self.model, tokenizer)
        self.key, self.admission, self.recorder = ApiKey(), Admission(cluster.limits), Recorder()
        self.is_cut_off = False  # from the journal
        self.journal = JournalClient("test", self._locate)
        self.streams = Streams(self.journal, self.resume, self.recorder, cluster.limits)
        self._link = asyncio.create_task(self.streams.keep_connected())

    async def start(self):
        app = create_app(self, [openai_routes.add_routes, responses_routes.add_routes])
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False)
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        listener = socket.create_server((HOST, 0))
        await self._server.startup([listener])
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        self.client = self._cluster.client.with_options(base_url=self.url)
        await until(lambda: self.journal.is_connected or not self._cluster.address)
        return self

    async def serve_grpc(self, port=0):
        self.grpc_server = grpc.aio.server()
        add_InferenceServicer_to_server(self, self.grpc_server)
        port = self.grpc_server.add_insecure_port(f"{HOST}:{port}")
        await self.grpc_server.start()
        return port

    async def generate(self, request):
        reply = self._processor.prepare(request, self._text.encode(request))
        return reply, await self.resume(reply.requests)

    async def resume(self, requests):
        batches = self._cluster.engine.events(requests, self)
        await anext(batches)
        return batches

    async def call(self, method, *arguments):
        if self.is_dead:
            await asyncio.Future()
        return method(self._cluster.store, *arguments)

    async def _locate(self):
        if self.is_cut_off or not self._cluster.address:
            raise ConnectionError
        return self._cluster.address

    async def cut_off(self):
        self.is_cut_off = True
        self.journal._connection.close()
        await until(lambda: not self.journal.is_connected)

    def drop_connections(self):
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    async def kill(self):
        self.is_dead = True
        self._link.cancel()
        await asyncio.wait([self._link])
        self._server.servers[0].close()
        self.drop_connections()


class Cluster(contextlib.AsyncExitStack):
    def __init__(self, http_client, **limits):
        super().__init__()
        self.limits = tiny_model()[0].settings.limits.model_copy(update=limits)
        self.engine, self.address = Engine(), None
        self.client = openai.AsyncOpenAI(
            api_key="any", base_url=f"http://{HOST}", max_retries=0, http_client=http_client
        )
        self.push_async_callback(self.client.close)
        self.restart_store()

    def restart_store(self):
        self.store = ResponseStore(self.limits.response_store_size, self.limits.response_store_s)

    async def start_journal(self):
        self._server = JournalServer(self.limits.journal_size, self.limits.journal_s)
        self.journal, self.address = self._server.journal, await self._server.open(HOST)
        self.callback(self._server._server.close)

    def kill_journal(self):
        self.address = None
        self._server._server.close()
        for connection in self.journal.ingresses:
            connection.close()

    async def ingress(self):
        ingress = await Ingress(self).start()
        self.push_async_callback(ingress.kill)
        return ingress
