"""The ingress's gRPC methods. A Serve config names `add_to_server` under `grpc_options`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from ray.serve.grpc_util import RayServegRPCContext

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.grpc import translation
from kvferry.deployments.grpc.inference_pb2_grpc import add_InferenceServicer_to_server
from kvferry.deployments.openai.bodies import check_size
from kvferry.deployments.openai.schema import ChatBody
from kvferry.deployments.refusals import describe
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.outputs import floats

CODE_OF_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.RESOURCE_EXHAUSTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}
SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
WATCH_SECONDS = 2

Health = health_pb2.HealthCheckResponse


def add_to_server(servicer: Any, server: Any) -> None:
    add_InferenceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


class Refused(Exception):
    """Serve sends a stream's status only if its method raises."""


class GrpcMethods:
    """Serve calls the method that has the RPC's name."""

    gateway: Gateway

    async def Generate(self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext) -> pb.GenerateResponse:
        with self._guarded(request, grpc_context):
            return translation.joined([piece async for piece in self._pieces(request)])

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.GenerateResponse]:
        with self._guarded(request, grpc_context):
            async with aclosing(self._pieces(request)) as pieces:
                async for piece in pieces:
                    yield piece

    async def Embed(self, request: pb.EmbedRequest, grpc_context: RayServegRPCContext) -> pb.EmbedResponse:
        with self._guarded(request, grpc_context):
            requests = (await self.gateway.api.embedding(translation.embedding_body(request, self._limits))).requests
            batches = await self.gateway.dispatcher.start(requests)
            vectors = {event.request_id: event.embedding or b"" async for batch in batches for event in batch}
            return pb.EmbedResponse(
                embeddings=[pb.Embedding(values=floats(vectors[each.id])) for each in requests],
                usage=pb.Usage(prompt_tokens=sum(len(each.prompt) for each in requests)),
            )

    async def Tokenize(self, request: pb.TokenizeRequest, grpc_context: RayServegRPCContext) -> pb.TokenIds:
        with self._guarded(request, grpc_context):
            return pb.TokenIds(ids=await self.gateway.api.tokenize(translation.tokenize_body(request, self._limits)))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: RayServegRPCContext
    ) -> pb.DetokenizeResponse:
        with self._guarded(request, grpc_context):
            return pb.DetokenizeResponse(text=await self.gateway.api.detokenize(translation.detokenize_body(request)))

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
        return self.gateway.api.model.settings.limits

    async def _health(self, service: str) -> Health:
        if service not in ("", SERVICE):
            return Health(status=Health.SERVICE_UNKNOWN)
        return Health(status=Health.NOT_SERVING if await self.gateway.problems() else Health.SERVING)

    async def _pieces(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        api, body = self.gateway.api, translation.generation_body(request, self._limits)
        requests = (await (api.chat(body) if isinstance(body, ChatBody) else api.completion(body))).requests
        usage = pb.Usage(prompt_tokens=len(requests[0].prompt))
        cached = None
        async with aclosing(await self.gateway.dispatcher.start(requests)) as batches:
            async for batch in batches:
                usage.completion_tokens += sum(len(event.token_ids) for event in batch)
                usage.cached_tokens = cached = batch[0].cached_tokens if cached is None else cached
                yield pb.GenerateResponse(choices=map(translation.choice, batch))
        yield pb.GenerateResponse(usage=usage)

    @contextmanager
    def _guarded(self, request: Message, context: RayServegRPCContext) -> Iterator[None]:
        try:
            self.gateway.key.check(dict(context.invocation_metadata()).get("authorization", ""))
            check_size(size := request.ByteSize(), self._limits)
            request.DiscardUnknownFields()
            if request.ByteSize() != size:
                raise InvalidRequest("The request has a field that this server doesn't know. Leave it out, or upgrade.")
            yield
        except Exception as error:
            status, body = describe(error)
            context.set_code(CODE_OF_STATUS.get(status, StatusCode.INTERNAL))
            context.set_details(body["error"]["message"])
            raise Refused(body["error"]["code"]) from None
