"""The ingress's routes in this process, in front of a gateway that gives the parts that a test dictates."""

import asyncio
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from kvferry.cluster.config import LimitSettings
from kvferry.cluster.journal.client import JournalClient
from kvferry.cluster.response_store import ResponseStore
from kvferry.deployments.access import ApiKey
from kvferry.deployments.dispatch.admission import Admission
from kvferry.deployments.ingress import ROUTES
from kvferry.deployments.processing.reply import Delta
from kvferry.deployments.protocols.http import create_app
from kvferry.deployments.resuming.streams import Streams
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.engine import InvalidRequest
from kvferry.engine.request import TokenEvent
from kvferry.engine.text.parts import Text

LIMITS = LimitSettings(max_body_size="200kB", response_store_size="300kB")


class DictatedGateway:
    """Each of `steps` is a part, a `Delta`, seconds to wait, or an error to raise."""

    def __init__(self):
        self.model = SimpleNamespace(settings=SimpleNamespace(limits=LIMITS))
        self.key, self.response_store = ApiKey(), self
        self.admission, self.recorder = Admission(LIMITS), Recorder()
        self.streams = Streams(JournalClient("test", None), None, self.recorder, LIMITS)
        self.reset()

    def reset(self):
        self.steps, self.finish, self.stop_reason = [Text("Hi")], "stop", None
        self.requests, self.open_replies, self.most_messages = [], 0, 1000
        self.store = ResponseStore(LIMITS.response_store_size, LIMITS.response_store_s)

    @property
    def conversation(self):
        return self.requests[-1].conversation

    async def call(self, method, *arguments):
        return method(self.store, *arguments)

    async def tokenize(self, model, conversation, add_special_tokens):
        return [0] * len(conversation.messages)

    async def generate(self, request):
        self.requests.append(request)
        if len(request.conversation.messages) > self.most_messages:
            raise InvalidRequest("It is long.", "prompt", "context_length_exceeded")
        params = request.params.model_copy(update={"max_tokens": min(request.params.max_tokens or 100, 100)})
        counts = {"prompt_tokens": 40, "cached_tokens": 32, "completion_tokens": 7, "reasoning_tokens": 3}
        name = f"reply{len(self.requests)}"
        reply = SimpleNamespace(name=name, model="tiny", params=params, read=lambda delta: delta, **counts)
        batches = self._batches(self.steps)
        await anext(batches)
        return reply, batches

    async def _batches(self, steps):
        event = TokenEvent("", 0, 0, [], stop_reason=self.stop_reason)
        self.open_replies += 1
        try:
            yield []
            for step in steps:
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    yield [step if isinstance(step, Delta) else Delta(0, [step], None, event)]
            yield [Delta(0, [], self.finish, event)]
        finally:
            self.open_replies -= 1


@pytest.fixture(scope="package")
def ingress():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFERRY_API_KEY", "sesame")
        gateway = DictatedGateway()
    routes = [each for each in ROUTES if each.__module__.split(".")[-2] in ("responses", "anthropic")]
    with TestClient(create_app(gateway, routes), headers={"x-api-key": "sesame"}) as http:
        yield gateway, http


@pytest.fixture
def gateway(ingress):
    ingress[0].reset()
    return ingress[0]


@pytest.fixture
def http(ingress, gateway):
    return ingress[1]
