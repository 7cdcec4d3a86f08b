"""Resuming through each fault, with the real clients and without Ray."""

import asyncio
import functools
import inspect
import json
import logging
import ssl

import grpc
import openai
import pytest

from kvferry.cluster import response_store
from kvferry.cluster.journal import client, connection, server
from kvferry.deployments.client import AsyncClient, Client
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.protocols import named_events
from kvferry.deployments.protocols.responses import background
from kvferry.deployments.protocols.resumable import open_stream
from kvferry.deployments.refusals import Unavailable
from kvferry.deployments.resuming import streams
from kvferry.engine import SamplingParams
from support.agent_types import checked_response_events

from .ingresses import HOST, Cluster, until

ALL = 10**9
TEST_SECONDS = 30
HI = [{"role": "user", "content": "A secret"}]
CLOCK = {"name": "clock", "parameters": {"type": "object"}}
USAGE = {"include_usage": True, "continuous_usage_stats": True}
CHAT = {"messages": HI, "n": 3, "tools": [{"type": "function", "function": CLOCK}], "logprobs": True, "top_logprobs": 1}
COMPLETION = {"prompt": ["One", "Two"], "n": 2, "max_tokens": 99, "stop": "STOP", "echo": True, "logprobs": 1}
RESPONSE = {"input": HI, "tools": [{"type": "function"} | CLOCK], "top_logprobs": 1, "background": True}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for module, name in ((client, "RETRY_SECONDS"), (server, "BEAT_SECONDS"), (background, "RENEW_SECONDS")):
        monkeypatch.setattr(module, name, 0.01)
    # Describing the routes would take most of each test's time.
    monkeypatch.setattr("kvferry.deployments.protocols.http.models_json_schema", lambda *_, **__: (0, {"$defs": {}}))
    monkeypatch.setattr("fastapi.FastAPI.openapi", lambda _: {})
    monkeypatch.delenv("KVFERRY_API_KEY", raising=False)


def with_cluster(**limits):
    """The test is a coroutine, and gets a cluster with a journal and two ingresses."""

    def decorate(test):
        async def run(**more):
            http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            async with asyncio.timeout(TEST_SECONDS), Cluster(http, **limits) as cluster:
                await cluster.start_journal()
                await test(cluster, await cluster.ingress(), await cluster.ingress(), **more)
                await until(lambda: cluster.engine.running == 0)

        def wrapper(**more):
            asyncio.run(run(**more))

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[3:])
        return functools.update_wrapper(wrapper, test, ("__name__", "__doc__"), ())

    return decorate


async def post(ingress, body, last=None, **more):
    """`last` is the last chunk that came."""
    create = (ingress.client.chat if "messages" in body else ingress.client).completions.create
    headers = {"Last-Event-ID": last["event_id"]} if last else {}
    more = {"resumable": True} | more
    return await create(model="", stream=True, stream_options=USAGE, extra_headers=headers, extra_body=more, **body)


async def get(ingress, events):
    after = {"starting_after": events[-1]["sequence_number"]} if len(events) > 1 else {}
    return await ingress.client.responses.retrieve(events[0]["response"]["id"], stream=True, **after)


async def take(stream, count=ALL):
    taken = []
    while len(taken) < count and (each := await anext(stream, None)):
        taken.append(each.to_dict(warnings=False))
    return taken


def texts(chunks):
    """All of each choice that doesn't depend on the size of its chunks."""
    found = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta, own = choice.get("delta") or {"content": choice["text"]}, found.setdefault(choice["index"], [""] * 3)
        arguments = "".join(each["function"].get("arguments", "") for each in delta.get("tool_calls", ()))
        own[:] = own[0] + delta.get("reasoning", ""), own[1] + delta["content"], own[2] + arguments
    return found


def without_ids(chunks):
    """Those of two requests differ."""
    return [{key: chunk[key] for key in ("choices", "usage")} for chunk in chunks]


async def begun(cluster, ingress, body):
    """A stream that stands at 20 tokens of each choice, and what has come of it."""
    cluster.engine.limit = 20
    if "input" in body:
        stream = await ingress.client.responses.create(model="", stream=True, **body)
        return stream, await take(stream, 12)
    stream = await post(ingress, body)
    return stream, await take(stream, 19 * 3)


async def rest(ingress, body, taken):
    return await take(await (get(ingress, taken) if "input" in body else post(ingress, body, taken[-1])))


@pytest.mark.parametrize("body", [CHAT, COMPLETION], ids=["chat", "completion"])
@with_cluster()
async def test_a_stream_is_the_same_however_often_it_moves_and_is_grouped(cluster, here, there, body):
    body = body | {"seed": 1}
    plain = await take(await post(here, body, resumable=False))
    whole = await take(await post(here, body, request_id="a"))
    assert texts(whole) == texts(plain) and whole[-1]["usage"] == plain[-1]["usage"] and len(whole) > len(plain)
    assert all(map(all, texts(whole).values())) if "messages" in body else "STOP" not in texts(whole)[0][1]
    taken, runs = [], cluster.engine.runs
    while not taken or taken[-1]["choices"]:
        cluster.engine.limit = len(taken) // 3 + 11
        here, there = there, here
        async with await post(here, body, taken and taken[-1], request_id="a") as stream:
            taken += await take(stream, 23)
    assert without_ids(taken) == without_ids(whole) and cluster.engine.runs > runs + 3
    assert len({(chunk["id"], chunk["created"]) for chunk in taken}) == 1
    assert await rest(there, body, taken[:1]) == taken[1:] and await rest(there, body, taken) == []


@pytest.mark.parametrize("fault", ["connection", "ingress", "journal, then ingress"])
@pytest.mark.parametrize("body", [CHAT, RESPONSE], ids=["chat", "response"])
@with_cluster()
async def test_what_was_seen_stands_though_the_engine_would_not_repeat_it(cluster, here, there, body, fault):
    cluster.engine.is_reproducible = False
    _, taken = await begun(cluster, here, body)
    if fault.startswith("journal"):
        cluster.kill_journal()
        await cluster.start_journal()
        await until(lambda: cluster.journal.size)
    here.drop_connections() if fault == "connection" else await here.kill()
    cluster.engine.limit = ALL
    taken += await rest(there, body, taken)
    if body is CHAT:
        assert (
            await rest(there, body, taken[:1]) == taken[1:]
            and taken[-1]["usage"]["completion_tokens"] == len(taken) - 1
        )
    else:
        assert await rest(there, body, checked_response_events(taken)[:1]) == taken
        stored = await there.client.responses.retrieve(taken[0]["response"]["id"])
        assert stored.to_dict() == taken[-1]["response"] and len(stored.output) == 3


@pytest.mark.parametrize("fault", ["lags", "restarts", "stays down"])
@pytest.mark.parametrize("body", [CHAT, RESPONSE], ids=["chat", "response"])
@pytest.mark.parametrize("is_reproducible", [True, False])
@with_cluster()
async def test_what_the_journal_lacks_is_generated_again_and_checked(
    cluster, here, there, monkeypatch, body, fault, is_reproducible
):
    monkeypatch.setattr(streams, "ANSWER_SECONDS", 0.2)
    cluster.engine.is_reproducible = is_reproducible
    stream, taken = await begun(cluster, here, body)
    there.streams.adopt = lambda name: None  # so that it starts only once `here` has died
    await here.cut_off() if fault == "lags" else cluster.kill_journal()
    cluster.engine.limit = 40
    taken += await take(stream, 45 if body is CHAT else 12)
    if body is RESPONSE:
        await until(lambda: cluster.store.get(taken[0]["response"]["id"], False).progress[0] == 40)
    await here.kill()
    if fault == "restarts":
        await cluster.start_journal()
    cluster.engine.limit = ALL
    if is_reproducible:
        held = await (get(there, taken[:1]) if body is RESPONSE else post(there, body, taken[0]))
        taken += await rest(there, body, taken)
        assert await take(held) == taken[body is CHAT :] and taken[-1].get("type") in (None, "response.completed")
    elif body is CHAT:
        with pytest.raises(openai.APIError, match="gave other tokens"):
            await rest(there, body, taken)
    else:
        assert [event["code"] for event in await rest(there, body, taken)] == ["stream_diverged"]
        await until(lambda: cluster.store.get(taken[0]["response"]["id"], False).state == "ended")
        assert (await there.client.responses.retrieve(taken[0]["response"]["id"])).status == "failed"


@with_cluster()
async def test_readers_at_two_ingresses_share_one_run(cluster, here, there):
    cluster.engine.is_reproducible = False
    first, taken = await begun(cluster, here, CHAT)
    others = await asyncio.gather(*(post(each, CHAT, taken[-1]) for each in (there, here, there)))
    await until(lambda: (cluster.engine.runs, cluster.engine.running) >= (2, 1) and cluster.engine.running == 1)
    cluster.engine.limit = ALL
    endings = await asyncio.gather(*map(take, (first, *others)))
    assert all(ending == endings[0] for ending in endings) and not endings[0][-1]["choices"]


@pytest.mark.parametrize("is_reproducible", [True, False])
@with_cluster()
async def test_an_ingress_that_was_cut_off_gives_way(cluster, here, there, is_reproducible):
    cluster.engine.is_reproducible = is_reproducible
    stale, taken = await begun(cluster, here, CHAT)
    await here.cut_off()
    fresh = await post(there, CHAT, taken[-1])
    cluster.engine.limit = 40
    stale_part, fresh_part = await take(stale, 60), await take(fresh, 60)
    here.is_cut_off = False
    await until(lambda: cluster.engine.running == 1)
    cluster.engine.limit = ALL
    fresh_part += await take(fresh)
    assert await rest(here, CHAT, taken) == fresh_part
    if is_reproducible:
        assert stale_part + await take(stale) == fresh_part
    else:
        with pytest.raises(openai.APIError, match="gave other tokens"):
            await take(stale)


@with_cluster()
async def test_a_journal_that_hangs_stalls_nothing_and_is_left(cluster, here, there, monkeypatch):
    monkeypatch.setattr(connection, "BEAT_SECONDS", 0.01)
    for each in cluster.journal.ingresses:
        each._transport.pause_reading()
        each._timer.cancel()
    hung = here.journal._connection
    assert not (await take(await post(here, CHAT)))[-1]["choices"] and cluster.journal.size == 0
    await hung.closed


@with_cluster(journal_s=0.05)
async def test_a_stream_that_nobody_comes_back_for_stops_and_expires(cluster, here, there):
    stream, _ = await begun(cluster, here, CHAT)
    assert cluster.engine.running == 1 and cluster.journal.size
    await stream.close()
    await until(lambda: cluster.engine.running == cluster.journal.size == 0)


@with_cluster(journal_size=8000)
async def test_a_stream_that_outgrows_the_journal_goes_on_and_can_be_resumed(cluster, here, there):
    whole = await take(await post(here, CHAT))
    assert cluster.journal.size == 0 and await rest(there, CHAT, whole[:200]) == whole[200:]


@pytest.mark.parametrize("lost", ["ingress", "ingress and store", "ingress and journal"])
@with_cluster()
async def test_a_background_response_finishes_without_its_ingress(cluster, here, there, monkeypatch, lost):
    cluster.engine.limit = 20
    name = (await here.client.responses.create(model="", **RESPONSE)).id
    await until(lambda: cluster.store.get(name, False).progress[0] == 20)
    with pytest.raises(openai.BadRequestError, match="still in progress"):
        await there.client.responses.create(model="", input="Hi", previous_response_id=name)
    if "journal" in lost:
        cluster.kill_journal()
    await here.kill()
    if "store" in lost:
        cluster.restart_store()
        await until(lambda: cluster.store.get(name, False))
    if "journal" in lost:
        await cluster.start_journal()
        monkeypatch.setattr(response_store, "LOST_SECONDS", 0)
        assert (await there.client.responses.retrieve(name)).status == "in_progress"
    cluster.engine.limit = ALL
    await until(lambda: cluster.store.get(name, False).state == "ended")
    response = await there.client.responses.retrieve(name)
    assert (response.status, response.output[2].name) == ("completed", "clock")
    assert (await there.client.responses.input_items.list(name)).data[0].content[0].text == "A secret"
    async with there.client.responses.stream(response_id=name, starting_after=5) as events:
        assert (await events.get_final_response()).output_text == response.output_text


@pytest.mark.parametrize("method", ["cancel", "delete"])
@with_cluster()
async def test_a_background_response_is_stopped_at_any_ingress(cluster, here, there, method):
    stream, taken = await begun(cluster, here, RESPONSE)
    name = taken[0]["response"]["id"]
    await getattr(there.client.responses, method)(name)
    taken += await take(stream)
    assert taken[-1]["code"] == "cancelled"
    await until(lambda: cluster.engine.running == 0)
    if method == "cancel":
        assert await rest(there, RESPONSE, taken[:1]) == taken
        assert (await there.client.responses.retrieve(name)).status == "cancelled"
    else:
        with pytest.raises(openai.NotFoundError):
            await get(there, taken)
        assert cluster.journal.size == 0 and cluster.store.size == response_store.RECORD_BYTES


@with_cluster(response_store_size=100)
async def test_a_background_response_that_cannot_be_stored_is_refused(cluster, here, there):
    cluster.engine.limit = 20
    with pytest.raises(openai.InternalServerError, match="no room"):
        await here.client.responses.create(model="", **RESPONSE)


@with_cluster(max_unread_tokens=50)
async def test_a_slow_reader_loses_its_connection_and_not_its_stream(cluster, here, there):
    async def request():
        return InferenceRequest(["One"], SamplingParams(n=8, max_tokens=99))

    stream = await open_stream(here, "completions", "", request)
    await until(lambda: not cluster.engine.running)
    with pytest.raises(Unavailable, match="too slowly. Resume it"):
        await anext(stream.entries)
    again = await open_stream(there, "completions", stream.event_id(stream.seen), request)
    assert len([entry async for batch in again.entries for entry in batch]) == 8 * 99 + 1


@with_cluster()
async def test_a_failure_is_final_but_a_stopping_ingress_hands_over(cluster, here, there):
    stream, taken = await begun(cluster, here, RESPONSE)
    cluster.engine.error = Unavailable("The server is stopping.", 503, "server_stopping")
    there.streams.adopt, adopt = lambda name: None, there.streams.adopt
    taken += await take(stream)
    assert taken[-1]["code"] == "stream_interrupted" and taken[-1]["sequence_number"] == len(taken) - 2
    cluster.engine.error, there.streams.adopt = Unavailable("Replicas keep failing.", 500), adopt
    await until(lambda: cluster.store.get(taken[0]["response"]["id"], False).state == "ended")
    (failed,) = await rest(there, RESPONSE, taken)
    assert failed["response"]["error"]["message"] == "Replicas keep failing."
    with pytest.raises(openai.APIError, match="keep failing"):
        await take(await post(there, CHAT))


@with_cluster()
async def test_our_grpc_clients_resume_by_themselves(cluster, here, there):
    options = {"n": 2, "seed": 1, "logprobs": 1, "tools": [CLOCK]}
    port = await here.serve_grpc()

    def pieces(responses):
        for choice in (choice for response in responses for choice in response.choices):
            for call in choice.tool_calls:
                call.id = ""
        return [choice for response in responses for choice in response.choices], responses[-1].usage

    async with AsyncClient(f"{HOST}:{port}") as rpc:
        expected = pieces([each async for each in rpc.stream(HI, **options)])
        with Client(f"{HOST}:{port}") as blocking, Client(f"{HOST}:{port}", resume_s=0.05) as hasty:
            cluster.engine.limit = 20
            one, two, three = rpc.stream(HI, **options), blocking.stream(HI, **options), hasty.stream(HI, **options)
            firsts = await anext(one), await asyncio.to_thread(next, two), await asyncio.to_thread(next, three)
            await here.kill()
            await here.grpc_server.stop(0)
            with pytest.raises(grpc.RpcError):
                await asyncio.to_thread(list, three)
            await there.serve_grpc(port)
            cluster.engine.limit = ALL
            assert pieces([firsts[0], *[each async for each in one]]) == expected
            assert pieces([firsts[1], *await asyncio.to_thread(list, two)]) == expected
        cluster.engine.limit, cluster.engine.error = 5, Unavailable("No replica came up.", 503)
        with pytest.raises(grpc.RpcError):  # at once, although its code is that of a lost connection
            _ = [each async for each in rpc.stream(HI)]
    await there.grpc_server.stop(0)


@with_cluster()
async def test_our_grpc_client_streams_from_a_server_that_cannot_resume(cluster, here, there):
    async def unknown(request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED)

    here.GenerateResumable = unknown
    async with AsyncClient(f"{HOST}:{await here.serve_grpc()}") as rpc:
        assert [each async for each in rpc.stream("One")][-1].usage.completion_tokens == 16
    await here.grpc_server.stop(0)


@with_cluster()
async def test_bad_input_the_key_keep_alives_and_the_log(cluster, here, there, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "kvferry")
    monkeypatch.setattr(named_events, "KEEP_ALIVE_SECONDS", 0.001)
    stream, taken = await begun(cluster, here, CHAT)
    await asyncio.sleep(0.01)
    cluster.engine.limit = ALL
    assert await take(stream) == await rest(there, CHAT, taken)
    name = (await here.client.responses.create(model="", input="Hi")).id
    for words, request in (
        ("not one that this server gave", post(here, CHAT, {"event_id": "7"})),
        ("Set resumable", post(here, CHAT, taken[0], resumable=False)),
        ("Set stream", here.client.completions.create(model="", prompt="a", extra_body={"resumable": True})),
        ("Set stream", here.client.responses.retrieve(name, starting_after=1)),
        ("Only a background response", here.client.responses.retrieve(name, stream=True)),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            await request
    secret, count, _ = taken[-1]["event_id"].split(".")
    with pytest.raises(openai.NotFoundError):
        await here.client.responses.retrieve(f"chat {secret}", stream=True)
    for wrong in (f"{secret}.{count}.00000000", f"{secret}.99999.00000000"):
        with pytest.raises(openai.APIError, match="gave other tokens"):
            await rest(here, CHAT, [{"event_id": wrong}])
    monkeypatch.setattr(there.key, "_key", b"sesame")
    for request in (post(there, CHAT, taken[0]), there.client.responses.retrieve(name, stream=True)):
        with pytest.raises(openai.AuthenticationError):
            await request
    log = "".join(each.getMessage() for each in caplog.records if each.name.startswith("kvferry"))
    assert "/v1/chat/completions" in log and not any(each in log for each in (secret[-32:], name, "A secret"))
    assert secret[-32:] not in json.dumps({key: value for key, value in taken[0].items() if key != "event_id"})
