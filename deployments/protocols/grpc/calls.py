"""What surrounds each gRPC call: its record, the key, its limits, and its status."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from google.protobuf.message import Message
from grpc import StatusCode
from ray.serve.grpc_util import RayServegRPCContext

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.offloading import offloaded
from kvferry.deployments.protocols.bodies import check_size
from kvferry.deployments.protocols.lists import OWN_LIMITS, check_items, check_length
from kvferry.deployments.refusals import Refusal, over_limit
from kvferry.deployments.telemetry.recorder import REQUEST_ID
from kvferry.engine.errors import InvalidRequest

M = TypeVar("M", bound=Message)
T = TypeVar("T")

TOKEN_FIELDS = ("ids", "token_ids", "texts")  # those of prompts, which the context and max_prompts bound
DENSITY = 4  # how many times as large a message would be as JSON
CODE_OF_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.RESOURCE_EXHAUSTED,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}


class Refused(Exception):
    """Serve sends a stream's status only if its method raises."""


@contextmanager
def guarded(gateway: Gateway, method: str, request: Message, context: RayServegRPCContext) -> Iterator[None]:
    serves_id = dict(context.trailing_metadata()).get("request_id", "")  # from the client, or made up by Serve
    metadata = {REQUEST_ID: serves_id} | dict(context.invocation_metadata())
    with gateway.recorder.recording(f"gRPC {method}", metadata) as record, gateway.admission.body() as body:
        context.set_trailing_metadata([(REQUEST_ID, record.id)])
        try:
            gateway.key.check(metadata.get("authorization", ""))
            check_size(size := request.ByteSize(), gateway.model.settings.limits)
            body.resize(size)
            request.DiscardUnknownFields()
            if request.ByteSize() != size:
                raise InvalidRequest("The request has a field that this server doesn't know. Leave it out, or upgrade.")
            yield
        except Exception as error:
            refusal = Refusal.of(error)
            context.set_code(CODE_OF_STATUS.get(refusal.status, StatusCode.INTERNAL))
            # Serve drops the trailing metadata of a call that fails.
            context.set_details(f"{refusal.message} The request's id is {record.id}.")
            raise Refused(refusal.code) from None


async def translated(translate: Callable[[M, LimitSettings], T], message: M, limits: LimitSettings) -> T:
    """Check the lengths of a message's lists, and only then copy them."""

    def work() -> T:
        _count_items(message, limits, 0)
        return translate(message, limits)

    return await offloaded(DENSITY * message.ByteSize(), work)


def _count_items(message: Message, limits: LimitSettings, items: int) -> int:
    for field, value in message.ListFields():
        if not field.is_repeated:
            items = _count_items(value, limits, items) if isinstance(value, Message) else items
        elif field.name in TOKEN_FIELDS:
            tokens = sum(len(each.ids) for each in value[: limits.max_prompts]) if field.message_type else len(value)
            if tokens > limits.max_json_values:
                raise over_limit(f"{field.name} has {tokens:,} values", "max_json_values", limits)
        else:
            if field.name in OWN_LIMITS:
                check_length(field.name, len(value), limits)
            items += len(value)
            check_items(field.name, items, limits)
            for each in value if field.message_type and not isinstance(value, Mapping) else ():
                items = _count_items(each, limits, items)
    return items
