"""A reply that is moved or resumed while it thinks, or in the middle of a call, is the same as an undisturbed one."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.deployments.client import Client
from support.models import tiny_chat_model
from support.servers import faulty_config
from trials.client import wait_for

pytestmark = pytest.mark.slow

TEMPLATE = "{{ tools }}<tool_call><function=<parameter={{ messages[0].content }}<think>\n"
TOOLS = [
    {"name": "write", "parameters": {"properties": {"text": {"type": "string", "minLength": 300, "maxLength": 300}}}}
]
TOOLS[0]["parameters"]["required"] = ["text"]
CALLS = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1, "max_tokens": 1500}
# When they are disturbed, the first two are thinking, one with a grammar and one without, and the third is calling.
REQUESTS = [
    CALLS | {"thinking_token_budget": 400},
    {"thinking_token_budget": 400, "seed": 2, "max_tokens": 450, "ignore_eos": True},
    CALLS | {"thinking_token_budget": 2},
]


def read(rpc, options, pieces):
    """Returns all of a reply but its call's id, which is new for each."""
    for response in rpc.stream([{"role": "user", "content": "Hi"}], **options):
        pieces += response.choices
    calls = [call for piece in pieces for call in piece.tool_calls]
    texts = {field: "".join(getattr(piece, field) for piece in pieces) for field in ("reasoning", "text")}
    ending = {"finish": pieces[-1].finish_reason, "thought": response.usage.reasoning_tokens}
    return texts | ending | {field: "".join(getattr(call, field) for call in calls) for field in ("name", "arguments")}


def test_a_drain_and_a_crash_change_no_thinking_and_no_call(ray):
    engine = {"num_kv_blocks": 800, "max_model_len": 2048, "threads": 1}
    model = {"model": str(tiny_chat_model("gemma2")), "chat_template": TEMPLATE}
    config = faulty_config(**model, engine=engine, pools={"main": {"min_replicas": 2}})
    with ray.serve(config) as server, Client(server.grpc_target, timeout=120) as rpc, ThreadPoolExecutor(3) as threads:

        def replies(disturb=None):
            streams = [[] for _ in REQUESTS]
            results = [threads.submit(read, rpc, *pair) for pair in zip(REQUESTS, streams, strict=True)]
            if disturb:
                wait_for(lambda: all(streams) and any(piece.tool_calls for piece in streams[2]), "the call to begin")
                disturb([replica for replica in server.serving() if replica["running"]])
            return [result.result() for result in results]

        expected = replies()
        assert [400 <= reply["thought"] < 430 for reply in expected] == [True, True, False] and expected[1]["text"]
        assert [len(json.loads(reply["arguments"])["text"]) for reply in expected[::2]] == [300, 300]
        assert replies(lambda busy: server.drain(max(busy, key=lambda replica: replica["running"]))) == expected
        assert server.counters()["migrations"] > 0
        wait_for(lambda: len(server.serving()) == len(server.cluster()["replicas"]) == 2, "two replicas")
        assert replies(lambda busy: [os.kill(replica["pid"], signal.SIGKILL) for replica in busy]) == expected
        assert server.counters()["resumes"] > 0
