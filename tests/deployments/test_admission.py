"""The dispatcher and the request record, in front of replicas whose every answer the test gives."""

import asyncio
import json
import logging
import threading
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvferry.cluster.config import LimitSettings
from kvferry.cluster.messages import Moved, Phase
from kvferry.deployments.dispatch.channel import Attempt, Lost
from kvferry.deployments.dispatch.dispatcher import BULK_PROMPTS, Dispatcher
from kvferry.deployments.offloading import LARGE, offloaded
from kvferry.deployments.processing.lanes import Lanes
from kvferry.deployments.processing.request import Conversation, InferenceRequest
from kvferry.deployments.refusals import Refusal, Unavailable
from kvferry.deployments.telemetry import recorder as recording
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.deployments.telemetry.totals import RequestTotals
from kvferry.deployments.telemetry.tracing import Tracing, exporter_class
from kvferry.engine import ConfigError, SamplingParams
from kvferry.engine.request import Request, TokenEvent

LIMITS = LimitSettings(max_queue=10, max_pending_size="1MiB")
LINES = []
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Replicas:
    """It is the router, and the channel to whichever replica `use` has named."""

    id = "channel"

    def __init__(self):
        self.submitted = asyncio.Queue()
        self.use("a")

    def use(self, name, pool="main", is_leaving=False):
        self.replica = SimpleNamespace(status=SimpleNamespace(name=name, pool=pool), is_leaving=is_leaving)

    async def channel_for(self, *_, **__):
        return SimpleNamespace(id=self.id, replica=self.replica, submit=self.submit, abort=lambda _: None)

    def stage_of(self, replica):
        return "prefill" if replica.status.pool == "prefill" else "decode"

    def submit(self, submission, on_event):
        attempt = Attempt(submission.request.id, 1, on_event, accepted=True)
        self.submitted.put_nowait((attempt, submission))
        return attempt

    async def next(self):
        return (await self.submitted.get())[0]


def requests(count, tokens=()):
    params = SamplingParams(seed=0)
    return [Request(f"r{number}", [5, 6, 7], params, frozenset(), {0: list(tokens)}) for number in range(count)]


def token(attempt, finish_reason=None, **more):
    if attempt.on_event(TokenEvent(attempt.id, 0, 0, [9], finish_reason=finish_reason, **more)):
        attempt.ended.set_result(None)


def in_a_loop(test):
    def run():
        replicas = Replicas()
        asyncio.run(asyncio.wait_for(test(Dispatcher(replicas, LIMITS), replicas), 20))

    return run


@pytest.fixture(autouse=True)
def lines(monkeypatch):
    """The request log."""
    handler, logger = logging.Handler(), logging.Logger("test")
    handler.emit = lambda record: LINES.append(record.getMessage())
    logger.addHandler(handler)
    monkeypatch.setattr(recording, "logger", logger)
    LINES.clear()


@in_a_loop
async def test_a_request_gets_all_its_places_or_none(dispatcher, replicas):
    with dispatcher.admit(25), pytest.raises(Unavailable, match="full, with 25"):  # an empty queue takes any
        dispatcher.admit(1)
    events = await dispatcher.start(dispatcher.admit(8), requests(8))
    with pytest.raises(Unavailable, match="full, with 8"):
        dispatcher.admit(3)
    assert (dispatcher.queued, dispatcher.open_calls) == (8, 1)
    token(await replicas.next())
    with dispatcher.admit(3), dispatcher.admit(5, force=True):
        assert dispatcher.queued == 15
    await events.aclose()
    assert (dispatcher.queued, dispatcher.open_calls) == (0, 0)


@in_a_loop
async def test_large_bodies_share_a_budget_that_keeps_no_small_one_out(dispatcher, _):
    with dispatcher.admission.body() as first, dispatcher.admission.body() as second:
        first.resize(1 << 20)
        first.resize(5 << 20)
        second.resize(10_000)
        with pytest.raises(Unavailable, match="max_pending_size"):
            second.resize(100_000)
    with dispatcher.admission.body() as later:
        later.resize(5 << 20)


@in_a_loop
async def test_a_prompt_keeps_its_place_until_a_replica_decodes_it(dispatcher, replicas):
    replicas.use("p", "prefill")
    events = await dispatcher.start(dispatcher.admit(2), requests(2))
    handed, done = await replicas.next(), await replicas.next()
    token(handed)
    token(done, "stop")
    assert dispatcher.queued == 1
    replicas.use("d", "decode")
    handed.ended.set_result(Moved(handed.id, Phase.HANDED_OVER, {}))
    token(await replicas.next())
    assert dispatcher.queued == 0
    await events.aclose()


@in_a_loop
async def test_a_short_request_starts_among_the_prompts_of_a_long_one(dispatcher, replicas):
    many = await dispatcher.start(dispatcher.admit(500), requests(500))
    few = await dispatcher.start(dispatcher.admit(2, force=True), requests(2, tokens=[4]))
    phases = [(await replicas.submitted.get())[1].phase for _ in range(501)]
    assert phases.index(Phase.RESUMING) <= 3 * BULK_PROMPTS
    await many.aclose()
    await few.aclose()


@in_a_loop
async def test_ending_all_calls_reaches_those_that_are_being_tokenized(dispatcher, _):
    running, tokenizing = await dispatcher.start(dispatcher.admit(1), requests(1)), dispatcher.admit(1)
    dispatcher.closed = Unavailable("Stopping.", 503)
    dispatcher.end_all(dispatcher.closed)
    for call in (anext(running), dispatcher.start(tokenizing, requests(1))):
        with pytest.raises(Unavailable, match="Stopping"):
            await call
    with pytest.raises(Unavailable, match="Stopping"):
        dispatcher.admit(1)
    assert (dispatcher.queued, dispatcher.open_calls) == (0, 0)


@in_a_loop
async def test_the_line_and_the_spans_tell_each_move_with_its_cause(dispatcher, replicas):
    recorder, spans = Recorder("json"), InMemorySpanExporter()
    recorder.tracing = Tracing(spans)
    with recorder.recording("/v1/completions", {"x-request-id": "mine", "traceparent": f"00-{TRACE}-{PARENT}-01"}):
        events = await dispatcher.start(dispatcher.admit(1), requests(1))
    assert not LINES  # its generation has outlived the call

    declined = await replicas.next()
    declined.accepted = False
    replicas.use("b")
    declined.ended.set_result(None)
    outcomes = [Phase.NEW, Phase.HANDED_OVER, Phase.MIGRATING, Phase.MIGRATING, None]
    for name, phase in zip("cdefg", outcomes, strict=True):
        attempt = await replicas.next()
        if name == "d":
            await asyncio.sleep(0.05)
            token(attempt, cached_tokens=2, prefill_seconds=0.03)
        replicas.use(name, is_leaving=name == "e")
        attempt.ended.set_result(Moved(attempt.id, phase, {}) if phase else Lost("It died."))
    token(await replicas.next(), "length")
    assert len([event async for batch in events for event in batch]) == 2

    (line,) = map(json.loads, LINES)
    assert [(move["from"], move["to"], move["cause"], move["reason"]) for move in line["moves"]] == [
        ("b", "c", "queue", None),
        ("c", "d", "handover", None),
        ("d", "e", "overflow", None),
        ("e", "f", "drain", None),
        ("f", "g", "failure", "It died."),
    ]
    expected = {"id": "mine", "status": 200, "prompt_tokens": 3, "cached_tokens": 2, "completion_tokens": 2}
    assert line.items() >= expected.items() and line["replicas"] == list("bcdefg")
    assert 0.02 <= line["queue_s"] <= line["first_token_s"] - 0.029 <= line["total_s"]

    recorder.tracing.provider.force_flush()
    *children, request = spans.get_finished_spans()
    assert (request.name, request.context.trace_id, request.parent.span_id) == (
        "llm_request",
        int(TRACE, 16),
        int(PARENT, 16),
    )
    assert [span.name for span in children] == ["queue", "prefill", "decode", *["engine"] * 6]
    assert [span.attributes["kvferry.replica"] for span in children if not span.status.is_ok] == ["f"]
    for span in children:
        assert span.parent.span_id == request.context.span_id
        assert request.start_time <= span.start_time <= span.end_time <= request.end_time

    with recorder.recording("/v1/models", {"traceparent": f"00-{TRACE}-{PARENT}-00"}):  # the caller doesn't sample it
        pass
    recorder.close()
    assert len(spans.get_finished_spans()) == len(children) + 1


@in_a_loop
async def test_each_way_to_end_has_its_outcome(dispatcher, replicas):
    recorder = Recorder()
    with recorder.recording("/a", {"x-request-id": 'x status=200\n"'}):
        await (await dispatcher.start(dispatcher.admit(1), requests(1))).aclose()
    with recorder.recording("/a", {}), pytest.raises(Unavailable):
        events = await dispatcher.start(dispatcher.admit(1), requests(1))
        token(await replicas.next(), "error", error="Ours.", internal_error=True)
        await anext(events)
    with recorder.recording("/a", {}):
        Refusal.of(Unavailable("It quotes the prompt.", 429, "queue_full"))
    with pytest.raises(asyncio.CancelledError), recorder.recording("/a", {}):
        raise asyncio.CancelledError
    with pytest.raises(ZeroDivisionError), recorder.recording("/a", {}):
        raise ZeroDivisionError
    assert LINES[0].startswith('Request id="x status=200\\n\\"" route=/a status=499 outcome=cancelled prompt_tokens=3')
    assert [line.split()[3] for line in LINES[1:]] == ["status=500", "status=429", "status=499", "status=500"]
    assert "error=queue_full" in LINES[2] and "quotes" not in LINES[2]
    outcomes = {key: count for key, count in recorder.totals.combined().items() if key.startswith("outcome")}
    assert outcomes == {"outcome cancelled": 2, "outcome failed": 2, "outcome overloaded": 1}


def test_totals_outlive_their_ingress_and_never_go_back():
    first, second, third = Recorder("none"), Recorder("none"), RequestTotals()
    copies = []
    for recorder in (first, first, second):
        with recorder.recording("/a", {}):
            pass
        copies.append(recorder.totals.copies())
    second.totals.learn(copies[1])
    third.learn(second.totals.copies())
    third.learn(copies[0])
    assert third.combined()["outcome completed"] == 3 and not LINES


def test_an_unknown_protocol_for_traces_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="Use grpc or http/protobuf"):
        exporter_class()


@in_a_loop
async def test_large_work_keeps_no_smaller_work_waiting(*_):
    lanes, release = Lanes(), threading.Event()
    chat = Conversation([{"role": "user", "content": [{"text": "a" * 2_000_000}]}])
    large = [InferenceRequest(prompts) for prompts in (["a" * 600_000] * 2, [chat], ["a"] * 2000)]
    stuck = [asyncio.create_task(lanes.run(lambda _: release.wait(), request)) for request in large * 8]
    stuck += [asyncio.create_task(offloaded(LARGE + 1, release.wait)) for _ in range(3)]
    try:
        await asyncio.sleep(0)
        assert await lanes.run(lambda request: request.prompts, InferenceRequest(["small"])) == ["small"]
        assert await offloaded(LARGE, threading.get_ident) != threading.get_ident()
    finally:
        release.set()
    await asyncio.gather(*stuck)
