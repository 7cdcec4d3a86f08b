import json
import socket
import tracemalloc
from types import SimpleNamespace

import pytest

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.access import ApiKey
from kvferry.deployments.protocols.bodies import parse, read_json
from kvferry.deployments.protocols.openai.schema import ChatBody, CompletionBody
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
