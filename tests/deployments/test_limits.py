import asyncio
import json
import socket
import tracemalloc
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.access import ApiKey
from kvferry.deployments.dispatch.admission import Admission, Share
from kvferry.deployments.grpc.inference_pb2 import GenerateRequest
from kvferry.deployments.protocols.anthropic.schema import MessagesBody
from kvferry.deployments.protocols.bodies import parse, read_body, read_json
from kvferry.deployments.protocols.grpc.calls import translated
from kvferry.deployments.protocols.grpc.translation import generation
from kvferry.deployments.protocols.http import create_app, json_response, large_json_response, post
from kvferry.deployments.protocols.openai.models import UnloadAdapterBody
from kvferry.deployments.protocols.openai.schema import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    TokenizeBody,
)
from kvferry.deployments.protocols.responses.schema import ResponseBody
from kvferry.deployments.telemetry.recorder import Recorder
from kvferry.engine import InvalidRequest

LIMITS = LimitSettings()


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: b"[" * 65 + b"]" * 65, "max_json_depth"),
        (lambda: b"[" + b"[]," * 5_000_000, "max_json_containers"),
        (lambda: b"{" + b'"":0,' * 3_000_000, "max_json_members"),
        (lambda: b"[" + b"1," * 7_000_000, "max_json_values"),
        (lambda: b" " * (LIMITS.max_body_size + 1), "max_body_size"),
    ],
)
def test_json_past_a_limit_is_refused_without_being_built(make, key):
    raw = make()
    tracemalloc.start()
    with pytest.raises(InvalidRequest, match=f"raise limits.{key}"):
        read_json(raw, LIMITS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * LIMITS.max_body_size


def test_brackets_inside_strings_do_not_count():
    body = {"prompt": '\\"[{:' * 300_000 + "\\", "next": [[["]" * 99]]]}
    assert read_json(json.dumps(body).encode(), LIMITS) == body
    assert read_json(b"[" * 64 + b"]" * 64, LIMITS)


@pytest.mark.parametrize(
    "field",
    [
        {"best_of": 2},
        {"suffix": "x"},
        {"tools": [{"function": {"name": "f"}}]},
        {"length_penalty": 2.0},
        {"use_beam_search": True},
    ],
    ids=str,
)
def test_a_field_that_would_change_the_result_is_refused_and_a_neutral_one_is_not(field):
    assert parse(CompletionBody, {"prompt": "a", "best_of": 1, "user": "me", "suffix": None}).prompt == "a"
    with pytest.raises(InvalidRequest, match=f"'{next(iter(field))}' is not supported"):
        parse(CompletionBody, {"prompt": "a"} | field)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        (
            {"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}}},
            "'g', which is not in tools",
        ),
        ({"tools": [{"function": {"name": "f"}}] * 2}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "'function'"),
        ({"response_format": {"type": "json_schema"}}, "Write it as"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
    ],
)
def test_a_contradictory_chat_body_is_refused(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        parse(ChatBody, {"messages": [{"role": "user", "content": "Hi"}]} | fields).tool_use()


@pytest.mark.parametrize(
    ("address", "key", "warned"), [("10.1.2.3", "", True), ("10.1.2.3", "k", False), ("127.0.0.1", "", False)]
)
def test_a_server_that_other_hosts_can_reach_without_a_key_says_so(monkeypatch, caplog, address, key, warned):
    monkeypatch.setenv("KVFERRY_API_KEY", key)
    monkeypatch.setattr(
        "psutil.net_if_addrs", lambda: {"card": [SimpleNamespace(family=socket.AF_INET, address=address)]}
    )
    ApiKey().warn_if_exposed()
    assert ("There is no API key" in caplog.text) == warned


@pytest.mark.parametrize(
    ("kind", "body", "key"),
    [
        (ChatBody, {"messages": [{"role": "user"}] * 10_001}, "max_messages"),
        (ChatBody, {"messages": [{"role": "user", "content": [0] * 60_000}] * 2}, "max_list_items"),
        (ChatBody, {"chat_template_kwargs": {"a": {"b": [0] * 100_001}}}, "max_list_items"),
        (ChatBody, {"tools": [{}] * 2049}, "max_tools"),
        (TokenizeBody, {"messages": [0] * 10_001}, "max_messages"),
        (CompletionBody, {"stop_token_ids": [0] * 1025}, "max_stop_token_ids"),
        (CompletionBody, {"logit_bias": dict.fromkeys(range(49_000), 1), "n": 128}, "max_logit_bias"),
        (CompletionBody, {"guided_choice": ["a"] * 100_001}, "max_list_items"),
        (CompletionBody, {"guided_json": "[" + "[]," * 100_000}, "max_schema_size"),
        (CompletionBody, {"structured_outputs": {"json": "[" + "[]," * 100_000}}, "max_schema_size"),
        (EmbeddingBody, {"input": ["a"] * 2049}, "max_prompts"),
        (ResponseBody, {"input": [0] * 10_001}, "max_messages"),
        (ResponseBody, {"include": ["a"] * 100_001}, "max_list_items"),
        (MessagesBody, {"stop_sequences": ["a"] * 65}, "max_stop_strings"),
        (MessagesBody, {"system": [0] * 100_001}, "max_list_items"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_long_list_is_refused_before_its_items_are_validated(kind, body, key):
    with pytest.raises(InvalidRequest, match=f"raise limits.{key}"):
        parse(kind, body, LIMITS)


def test_a_prompt_of_token_ids_is_bounded_only_by_the_context():
    for kind, field in ((CompletionBody, "prompt"), (EmbeddingBody, "input"), (DetokenizeBody, "tokens")):
        assert len(getattr(read_body(kind, json.dumps({field: [1] * 310_000}).encode(), LIMITS), field)) == 310_000
    several = json.dumps({"metadata": {"prompt": []}, "prompt": [[1] * 160_000] * 2}, indent=1).encode()
    assert len(read_body(CompletionBody, several, LIMITS).prompt) == 2


def test_millions_of_values_outside_the_prompt_are_refused_without_being_parsed():
    raw = b'{"prompt": [1, 2], "stop_token_ids": [' + b"1," * 2_500_000 + b"this is not JSON"
    with pytest.raises(InvalidRequest, match="raise limits.max_list_items"):
        read_body(CompletionBody, raw, LIMITS)


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        (lambda: {"sampling": {"stop_token_ids": [0] * 1025}}, "max_stop_token_ids"),
        (lambda: {"sampling": {"logit_bias": dict.fromkeys(range(1025), 1)}}, "max_logit_bias"),
        (lambda: {"sampling": {"choice": {"values": ["a"] * 100_001}}}, "max_list_items"),
        (lambda: {"conversation": {"messages": [{}] * 10_001}}, "max_messages"),
        (lambda: {"conversation": {"messages": [{"tool_calls": [{}] * 100_000}]}}, "max_list_items"),
        (lambda: {"conversation": {"chat_template_kwargs": json.dumps({"a": [0] * 100_001})}}, "max_list_items"),
        (lambda: {"token_ids": {"ids": [0] * 3_000_001}}, "max_json_values"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_long_list_in_a_grpc_message_is_refused(fields, key):
    with pytest.raises(InvalidRequest, match=f"raise limits.{key}"):
        asyncio.run(translated(generation, GenerateRequest(**fields()), LIMITS))


def test_a_reply_that_is_encoded_in_pieces_is_the_same_json():
    scored = {"content": [{"token": "\ud800é", "top": [{"a": [1, 2]}], "none": {}}], "offsets": [0, 1], "empty": []}
    reply = {"choices": [{"logprobs": scored, "top": [None, {"a": 1.5}]}] * 2, "usage": None}
    assert asyncio.run(large_json_response(lambda: reply)).body == json_response(reply).body


def test_a_full_queue_refuses_a_body_unread_unless_it_takes_no_place():
    def add_routes(app, _):
        async def answer(body):
            return json_response({})

        post(app, "/generate", CompletionBody)(answer)
        post(app, "/unload", UnloadAdapterBody)(answer)

    admission, model = Admission(LIMITS), SimpleNamespace(settings=SimpleNamespace(limits=LIMITS))
    key = SimpleNamespace(check=lambda *_: None)
    gateway = SimpleNamespace(model=model, key=key, admission=admission, recorder=Recorder("none"))
    with TestClient(create_app(gateway, [add_routes])) as http, Share(admission.queue) as places:
        assert http.post("/generate", content=b"not JSON").status_code == 400
        places.resize(LIMITS.max_queue)
        assert http.post("/generate", content=b"not JSON").status_code == 429
        assert http.post("/generate", json={"prompt": "a"}, headers={"Last-Event-ID": "1"}).status_code == 200
        assert http.post("/unload", json={"lora_name": "a"}).status_code == 200
