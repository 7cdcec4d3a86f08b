"""Anthropic's Messages API, without a server."""

import asyncio
import json

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from anthropic.types.shared import ErrorResponse

from kvferry.deployments.processing.request import Thinking
from kvferry.deployments.protocols import named_events as streams
from kvferry.deployments.protocols.anthropic.schema import CountTokensBody, MessagesBody
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.text.parts import Arguments, CallStart, Reasoning, Text
from kvferry.engine.text.tool_use import Tool, ToolUse
from support.agent_types import checked_message, checked_message_events, named_events
from trials.client import wait_for

ASK = {"model": "tiny", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}
THINK = {"thinking": {"type": "adaptive"}}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
TURN = [Reasoning("Hm"), Reasoning("m."), Text("Let me look."), CallStart(0, "a" * 9, "clock")]
TURN += [Arguments(0, '{"zone":'), Arguments(0, ' "UTC"}'), CallStart(1, "b" * 9, "clock"), Arguments(1, "{}")]


def create(http, **fields):
    return checked_message(http.post("/v1/messages?beta=true", json=ASK | fields).raise_for_status().json())


def stream(http, **fields):
    return checked_message_events(named_events(http.post("/v1/messages", json=ASK | fields | {"stream": True}).text))


def error_of(response):
    return response.status_code, ErrorResponse.model_validate(response.json()).error


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (MessagesBody, message_create_params.MessageCreateParamsStreaming),
        (MessagesBody, beta_params.MessageCreateParamsStreaming),
        (CountTokensBody, message_count_tokens_params.MessageCountTokensParams),
    ],
)
def test_every_field_of_the_anthropic_package_is_known(kind, params):
    assert params.__annotations__.keys() - {*kind.model_fields, *kind.ignored, *kind.neutral} <= {"betas"}  # a header


def test_a_reply_has_a_block_for_each_part_and_its_stream_has_the_same(http, gateway):
    gateway.steps, gateway.finish = TURN, "tool_calls"
    message, events = create(http, **THINK), stream(http, **THINK)
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hmm.", "signature": "kvferry."},
        {"type": "text", "text": "Let me look."},
        {"type": "tool_use", "id": "toolu_aaaaaaaaa", "name": "clock", "input": {"zone": "UTC"}},
        {"type": "tool_use", "id": "toolu_bbbbbbbbb", "name": "clock", "input": {}},
    ]
    assert message["stop_reason"] == events[-2]["delta"]["stop_reason"] == "tool_use"
    usage = message["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (8, 32, 7)
    assert events[-2]["usage"] == usage and events[0]["message"]["content"] == []
    steps = [(event["type"].removeprefix("content_block_"), event.get("index")) for event in events]
    blocks = [(step, n) for n, deltas in enumerate((3, 1, 2, 1)) for step in ("start", *["delta"] * deltas, "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_our_reply_comes_back_as_one_message_with_its_thinking(http, gateway, display):
    gateway.steps, gateway.finish = TURN, "tool_calls"
    thinking = {"type": "enabled", "budget_tokens": 20, "display": display}
    content = create(http, thinking=thinking)["content"]
    assert content[0]["thinking"] == ("" if display == "omitted" else "Hmm.")
    assert ("Hm" in str(stream(http, thinking=thinking))) == (display != "omitted")
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_aaaaaaaaa", "content": [{"type": "text", "text": "Noon"}]},
        {"type": "tool_result", "tool_use_id": "toolu_bbbbbbbbb", "content": "No zone", "is_error": True},
        {"type": "document", "title": "Note", "source": {"type": "text", "media_type": "text/plain", "data": "Hurry"}},
    ]
    create(
        http,
        messages=[*ASK["messages"], {"role": "assistant", "content": content}, {"role": "user", "content": results}],
    )
    calls = [
        {"id": "toolu_aaaaaaaaa", "function": {"name": "clock", "arguments": {"zone": "UTC"}}},
        {"id": "toolu_bbbbbbbbb", "function": {"name": "clock", "arguments": {}}},
    ]
    assert gateway.conversation.messages[1:] == [
        {"role": "assistant", "content": "Let me look.", "reasoning": "Hmm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_aaaaaaaaa", "content": "Noon"},
        {"role": "tool", "tool_call_id": "toolu_bbbbbbbbb", "content": "Error: No zone"},
        {"role": "user", "content": "Note\nHurry"},
    ]


def test_thinking_is_off_and_hidden_unless_it_is_asked_for(http, gateway):
    gateway.steps = [Reasoning("Hm"), Text("Hi")]
    assert create(http, output_config={"effort": "high"})["content"] == [{"type": "text", "text": "Hi"}]
    assert gateway.conversation.thinking == Thinking(enabled=False)
    create(http, thinking={"type": "enabled", "budget_tokens": 20}, output_config={"effort": "high"})
    assert gateway.conversation.thinking == Thinking(True, "high", 20)


@pytest.mark.parametrize("as_blocks", [True, False])
def test_the_billing_line_is_dropped_from_the_system_prompt_only(http, gateway, as_blocks):
    lines = ["x-anthropic-billing-header: cc_version=2.1.37.0d9; cch=fa690;", "Be brief.", "Be kind."]
    blocks = [{"type": "text", "text": line, "cache_control": {"type": "ephemeral"}} for line in lines]
    create(http, system=blocks if as_blocks else "\n".join(lines), messages=[{"role": "user", "content": lines[0]}])
    assert [message["content"] for message in gateway.conversation.messages] == ["Be brief.\nBe kind.", lines[0]]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "any"}, ("required", None, True)),
        ({"type": "none"}, ("none", None, True)),
        ({"type": "tool", "name": "clock"}, ("required", ["clock"], False)),
    ],
)
def test_tool_choice(http, gateway, choice, expected):
    create(http, tools=[CLOCK | {"strict": True}], tool_choice=choice)
    assert gateway.conversation.tool_use == ToolUse([Tool("clock", None, {"type": "object"}, True)], *expected)


def test_sampling_a_schema_and_a_prefill_reach_the_request(http, gateway):
    messages = [*ASK["messages"], {"role": "assistant", "content": "{"}]
    form = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    create(http, messages=messages, stop_sequences=["END"], top_k=3, output_config=form)
    params = gateway.requests[-1].params
    assert (params.max_tokens, list(params.stop), params.top_k) == (50, ["END"], 3)
    assert params.structured_outputs and "temperature" not in params.model_fields_set
    assert gateway.conversation.variables == {"continue_final_message": True}


@pytest.mark.parametrize(
    ("finish", "stop", "max_tokens", "expected"),
    [
        ("stop", 2, 50, ("end_turn", None)),
        ("stop", "END", 50, ("stop_sequence", "END")),
        ("length", None, 50, ("max_tokens", None)),
        ("length", None, 32_000, ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(http, gateway, finish, stop, max_tokens, expected):
    gateway.finish, gateway.stop_reason = finish, stop
    message = create(http, max_tokens=max_tokens)
    assert (message["stop_reason"], message["stop_sequence"]) == expected


@pytest.mark.parametrize(
    ("finish", "expected"), [("length", {"a": 1}), ("tool_calls", {"INVALID_JSON": '{"a": 1, "b'})]
)
def test_arguments_that_are_not_whole_never_pass_for_a_finished_call(http, gateway, finish, expected):
    gateway.steps, gateway.finish = [CallStart(0, "a" * 9, "clock"), Arguments(0, '{"a": 1, "b')], finish
    assert create(http)["content"][0]["input"] == expected


def test_pings_fill_every_silence_even_that_of_hidden_thinking(http, gateway, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.02)
    gateway.steps = [0.05, Text("a"), *[Reasoning("Hm"), 0.005] * 10, Text("b")]
    kinds = " ".join(event["type"] for event in stream(http))
    assert kinds.startswith("message_start ping") and "content_block_delta ping" in kinds
    assert kinds.count("message_start") == 1 and kinds.count("content_block_delta") == 2


def test_a_failure_in_mid_stream_is_an_error_event(http, gateway):
    gateway.steps = [Text("a"), Unavailable("No replica came up.", 503)]
    assert stream(http)[-1]["error"] == {"type": "overloaded_error", "message": "No replica came up."}
    assert error_of(http.post("/v1/messages", json=ASK))[0] == 503


@pytest.mark.parametrize(("path", "body"), [("/v1/messages", ASK), ("/v1/responses", {"input": "Hi"})])
def test_a_client_that_hangs_up_in_a_silence_aborts_its_request(http, gateway, path, body):
    gateway.steps = [Text("a"), 100.0]

    async def hang_up():
        heard, inbox = asyncio.Event(), [{"type": "http.request", "body": json.dumps(body | {"stream": True}).encode()}]

        async def receive():
            return inbox.pop() if inbox else await heard.wait() and {"type": "http.disconnect"}

        async def send(message):
            if b"delta" in message.get("body", b""):
                asyncio.get_running_loop().call_later(0.01, heard.set)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await http.app(scope | {"headers": [(b"x-api-key", b"sesame")]}, receive, send)

    http.portal.call(hang_up)
    assert gateway.requests
    wait_for(lambda: gateway.open_replies == 0, "the abort", 5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image' is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "Give it the role assistant"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "base64"}}]}]},
            "only text",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "give a tool with an input_schema"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "map"}}, "'map', which is not in tools"),
        ({"mcp_servers": [{}]}, "pass their tools"),
        ({"temprature": 0}, "Did you mean 'temperature'"),
        ({"temperature": -1}, "temperature"),
        ({"chat_template_kwargs": {"messages": []}}, "not a template variable"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, "limits.max_json_depth"),
    ],
)
def test_bad_input_gets_anthropics_error_with_a_remedy(http, fields, message):
    status, error = error_of(http.post("/v1/messages", json=ASK | fields))
    assert (status, error.type) == (400, "invalid_request_error") and message in error.message


def test_other_errors_have_anthropics_shape_too(http, gateway):
    assert error_of(http.post("/v1/messages", json=ASK | {"system": "a" * 200_000}))[0] == 413
    assert error_of(http.get("/v1/messages/batches"))[1].type == "not_found_error"
    assert error_of(http.post("/v1/messages", json=ASK, headers={"x-api-key": "no"}))[1].type == "authentication_error"
    gateway.most_messages = 0
    assert error_of(http.post("/v1/messages", json=ASK))[1].message.startswith("prompt is too long")


def test_every_route_needs_the_key_in_either_header(http):
    routes = [(method, path) for path, methods in http.app.openapi()["paths"].items() for method in methods]
    assert len(routes) == 8
    for method, path in routes:
        assert http.request(method, path, headers={"x-api-key": "no"}).status_code == 401
        assert (
            http.request(method, path, headers={"x-api-key": "no", "Authorization": "Bearer sesame"}).status_code != 401
        )
