"""The ingress's gRPC methods."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial

from grpc import StatusCode
from grpc_health.v1 import health_pb2
from ray.serve.grpc_util import RayServegRPCContext

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.processing.request import Prompt
from kvferry.deployments.protocols.grpc import translation
from kvferry.deployments.protocols.grpc.calls import guarded, translated
from kvferry.deployments.protocols.resumable import Resumable, open_stream
from kvferry.deployments.refusals import status_of
from kvferry.deployments.resuming.entries import Ending
from kvferry.deployments.resuming.stream import INTERRUPTED, raised
from kvferry.engine.outputs import floats
from kvferry.engine.request import TokenEvent

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
WATCH_SECONDS = 2

Health = health_pb2.HealthCheckResponse


class GrpcMethods:
    """Serve calls the method that has the RPC's name."""

    gateway: Gateway

    async def Generate(self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext) -> pb.GenerateResponse:
        with guarded(self.gateway, "Generate", request, grpc_context):
            return await asyncio.to_thread(translation.joined, [piece async for piece in self._pieces(request)])

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.GenerateResponse]:
        with guarded(self.gateway, "GenerateStream", request, grpc_context):
            async with aclosing(self._pieces(request)) as pieces:
                async for piece in pieces:
                    yield piece

    async def GenerateResumable(
        self, request: pb.ResumableRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.GenerateResponse]:
        with guarded(self.gateway, "GenerateResumable", request, grpc_context):
            read_request = partial(translated, translation.generation, request.request, self._limits)
            stream = await open_stream(self.gateway, "grpc", request.last_event_id, read_request)
            async with aclosing(stream.entries):
                async for response in _resumable_responses(stream):
                    yield response

    async def Embed(self, request: pb.EmbedRequest, grpc_context: RayServegRPCContext) -> pb.EmbedResponse:
        with guarded(self.gateway, "Embed", request, grpc_context):
            reply, batches = await self.gateway.generate(await translated(translation.embedding, request, self._limits))
            deltas = [reply.read(event) async for batch in batches for event in batch]
            vectors = sorted((delta.choice, delta.event.embedding or b"") for delta in deltas)
            embeddings = await asyncio.to_thread(lambda: [pb.Embedding(values=floats(raw)) for _, raw in vectors])
            return pb.EmbedResponse(embeddings=embeddings, usage=pb.Usage(prompt_tokens=reply.prompt_tokens))

    async def Tokenize(self, request: pb.TokenizeRequest, grpc_context: RayServegRPCContext) -> pb.TokenIds:
        with guarded(self.gateway, "Tokenize", request, grpc_context):
            chat = request.HasField("conversation")
            prompt: Prompt = request.text
            if chat:
                prompt = await translated(translation.conversation, request.conversation, self._limits)
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            return pb.TokenIds(ids=await self.gateway.tokenize(request.model, prompt, special))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: RayServegRPCContext
    ) -> pb.DetokenizeResponse:
        with guarded(self.gateway, "Detokenize", request, grpc_context):
            return pb.DetokenizeResponse(text=await self.gateway.detokenize(request.model, request.token_ids))

    async def Check(self, request: health_pb2.HealthCheckRequest, grpc_context: RayServegRPCContext) -> Health:
        """Health needs no key."""
        if (health := await self._health(request.service)).status == Health.SERVICE_UNKNOWN:
            grpc_context.set_code(StatusCode.NOT_FOUND)
            grpc_context.set_details(f"There is no such service. Ask for {SERVICE}, or for none.")
        return health

    async def Watch(self, request: health_pb2.HealthCheckRequest) -> AsyncIterator[Health]:
        told = None
        while True:
            if (health := await self._health(request.service)) != told:
                yield (told := health)
            await asyncio.sleep(WATCH_SECONDS)

    @property
    def _limits(self) -> LimitSettings:
        return self.gateway.model.settings.limits

    async def _health(self, service: str) -> Health:
        if service not in ("", SERVICE):
            return Health(status=Health.SERVICE_UNKNOWN)
        return Health(status=Health.NOT_SERVING if self.gateway.monitor.problems() else Health.SERVING)

    async def _pieces(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        reply, batches = await self.gateway.generate(await translated(translation.generation, request, self._limits))
        async with aclosing(batches):
            async for batch in batches:
                yield pb.GenerateResponse(choices=[translation.choice(reply.read(event)) for event in batch])
        yield pb.GenerateResponse(usage=translation.usage(reply))


async def _resumable_responses(stream: Resumable) -> AsyncIterator[pb.GenerateResponse]:
    reply, sent = stream.head.reply, stream.seen
    yield pb.GenerateResponse(event_id=stream.event_id(sent))
    try:
        async for batch in stream.entries:
            choices, last = [], batch[-1][1]
            for position, entry in batch:
                if isinstance(entry, TokenEvent):
                    delta = reply.read(entry)
                    if position.number > sent.number:
                        choices.append(translation.choice(delta))
                        sent = position
            if choices:
                yield pb.GenerateResponse(choices=choices, event_id=stream.event_id(sent))
            if isinstance(last, Ending) and last.refusal:
                raise raised(last.refusal)
    except Exception as error:
        if status_of(error)[1] != INTERRUPTED:  # a status code can't tell our errors from those of a proxy
            yield pb.GenerateResponse()
        raise
    yield pb.GenerateResponse(usage=translation.usage(reply))
