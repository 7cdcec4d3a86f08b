"""A reply that is moved or resumed while it thinks, or in the middle of a call, is the same as an undisturbed one."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from kvferry.deployments.client import Client
from support.servers import ROOT
from trials.client import wait_for

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"text": {"type": "string", "minLength": 300, "maxLength": 300}}, "required": ["text"]}
TOOLS = [{"name": "write", "parameters": SCHEMA}]
CALLS = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1, "max_tokens": 1500}
# When they are disturbed, the first two are thinking, one with a grammar and one without, and the third is calling.
REQUESTS = [
    CALLS | {"thinking_token_budget": 400},
    {"thinking_token_budget": 400, "seed": 2, "max_tokens": 450, "ignore_eos": True},
    CALLS | {"thinking_token_budget": 2},
]
CHAT = CALLS | {"messages": HI, "n": 2, "logprobs": True, "tools": [{"type": "function", "function": TOOLS[0]}]}
CHAT["extra_body"] = {"thinking_token_budget": 100, "request_id": "chat"}
COMPLETION = {"prompt": ["One", "Two"], "seed": 3, "max_tokens": 1500, "echo": True, "logprobs": 1, "stop": '"}'}
COMPLETION["extra_body"] = {"guided_json": SCHEMA | {"type": "object"}}
RESPONSE = {"input": "Hi", "max_output_tokens": 450, "extra_body": {"seed": 4, "ignore_eos": True}}


def over_grpc(rpc, options, pieces):
    """Returns all of a reply but its call's id, which is new for each."""
    for response in rpc.stream(HI, **options):
        pieces += response.choices
    calls = [call for piece in pieces for call in piece.tool_calls]
    texts = {field: "".join(getattr(piece, field) for piece in pieces) for field in ("reasoning", "text")}
    ending = {"finish": pieces[-1].finish_reason, "thought": response.usage.reasoning_tokens}
    return texts | ending | {field: "".join(getattr(call, field) for call in calls) for field in ("name", "arguments")}


def over_http(events, pieces):
    """Returns what two requests have in common."""
    for event in events:
        pieces.append(event.to_dict())
    if "choices" in pieces[0]:
        assert len({(chunk["id"], chunk["created"]) for chunk in pieces}) == 1
        chunks = json.dumps([chunk["choices"] for chunk in pieces])
        return re.sub(r'"id": "\w{9}"', "", chunks), pieces[-1]["usage"]["completion_tokens"]
    return [(event["sequence_number"], event["type"], event.get("delta"), event.get("text")) for event in pieces]


@pytest.fixture(scope="module")
def replies(server):
    """It reads streams of every kind at once, with the client that the docs show."""
    example = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "resuming.md").read_text(), re.S)[1], example)
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0, http_client=http)

    def replies(disturb=None):
        events = [
            example["chunks"](client.chat.completions.create, model="", **CHAT),
            example["chunks"](client.completions.create, model="", **COMPLETION),
            example["response_events"](client, **RESPONSE),
        ]
        unread, streams = client.responses.create(**RESPONSE, background=True), [[] for _ in range(6)]
        results = [threads.submit(over_grpc, rpc, *pair) for pair in zip(REQUESTS, streams, strict=False)]
        results += [threads.submit(over_http, *pair) for pair in zip(events, streams[3:], strict=True)]
        if disturb:
            wait_for(lambda: all(streams) and any(piece.tool_calls for piece in streams[2]), "the call to begin")
            busy = [replica for replica in server.serving() if replica["running"]]
            assert not any(result.done() for result in results)
            disturb(max(busy, key=lambda replica: replica["running"]))
        found = [result.result() for result in results]
        wait_for(lambda: client.responses.retrieve(unread.id).status == "incomplete", "the unread response")
        found.append(client.responses.retrieve(unread.id).output[0].content)
        server.wait_until_idle()
        return found

    with client, Client(server.grpc_target, timeout=180, resume_s=120) as rpc, ThreadPoolExecutor(6) as threads:
        yield replies


@pytest.fixture(scope="module")
def expected(replies):
    found = replies()
    assert [400 <= reply["thought"] < 430 for reply in found[:3]] == [True, True, False] and found[1]["text"]
    assert [len(json.loads(reply["arguments"])["text"]) for reply in found[:3:2]] == [300, 300]
    return found


def kill(ray, *titles, pids=()):
    found = {title: [] for title in titles}
    for process in ray.process.family():
        for title in titles:
            with suppress(psutil.Error):
                found[title] += [process.pid] if title in "".join(process.cmdline()[:1]).rpartition("/")[2] else []
    assert all(found.values()), found
    for pid in (*pids, *(pid for each in found.values() for pid in each)):
        os.kill(pid, signal.SIGKILL)


def test_a_drain_changes_nothing(server, replies, expected):
    before = server.counters()["migrations"]
    assert replies(server.drain) == expected
    assert server.counters()["migrations"] > before


def test_the_death_of_the_proxy_the_ingress_and_an_engine_at_once_changes_nothing(ray, server, replies, expected):
    assert replies(lambda busy: kill(ray, "haproxy", ":Ingress", pids=[busy["pid"]])) == expected


def test_the_death_of_the_journal_and_the_ingress_at_once_changes_nothing(ray, replies, expected):
    assert replies(lambda busy: kill(ray, ":JournalActor", ":Ingress")) == expected
