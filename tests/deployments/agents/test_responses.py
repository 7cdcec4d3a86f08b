"""OpenAI's Responses API, without a server."""

import pytest
from openai.types.responses import ResponseItemList, input_token_count_params, response_create_params
from ray.exceptions import RayError

from kvferry.deployments.processing.reply import Delta
from kvferry.deployments.protocols import named_events as streams
from kvferry.deployments.protocols.responses.schema import InputTokensBody, ResponseBody
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.request import TokenEvent, TokenLogprobs
from kvferry.engine.text.parts import Arguments, CallStart, Reasoning, Text
from kvferry.engine.text.tool_use import Tool
from support.agent_types import checked_response, checked_response_events, named_events

CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}, "strict": True}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
TOOLS = [{"type": "namespace", "name": "time", "description": "Tells time.", "tools": [CLOCK]}, PATCH]
TURN = [Reasoning("Hm"), Reasoning("m."), Text("Let me look."), CallStart(0, "a" * 9, "time__clock")]
TURN += [Arguments(0, '{"zone":'), Arguments(0, '"UTC"}'), CallStart(1, "b" * 9, "patch", True), Arguments(1, "+x")]
RESULTS = [
    {"type": "function_call_output", "call_id": "call_aaaaaaaaa", "output": "Noon"},
    {
        "type": "custom_tool_call_output",
        "call_id": "call_bbbbbbbbb",
        "output": [{"type": "input_text", "text": "Done"}],
    },
]


def post(http, **fields):
    return http.post("/v1/responses", json={"input": "Hi"} | fields)


def create(http, **fields):
    return checked_response(post(http, **fields).raise_for_status().json())


def stream(http, **fields):
    return checked_response_events(named_events(post(http, stream=True, **fields).text))


def retrieve(http, response):
    return checked_response(http.get(f"/v1/responses/{response['id']}").raise_for_status().json())


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (ResponseBody, response_create_params.ResponseCreateParamsStreaming),
        (InputTokensBody, input_token_count_params.InputTokenCountParams),
    ],
)
def test_every_field_of_the_openai_package_is_known(kind, params):
    assert params.__annotations__.keys() - {*kind.model_fields, *kind.ignored, *kind.neutral} == set()


def test_a_stream_builds_each_item_and_ends_in_the_stored_response(http, gateway):
    gateway.steps, gateway.finish = TURN, "tool_calls"
    events = stream(http, tools=TOOLS)
    response = events[-1]["response"]
    assert " ".join(event["type"].removeprefix("response.") for event in events) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.delta function_call_arguments.done "
        "output_item.done "
        "output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done completed"
    )
    thought, said, function, custom = output = response["output"]
    assert (thought["content"][0]["text"], said["content"][0]["text"]) == ("Hmm.", "Let me look.")
    assert (function["namespace"], function["name"], function["arguments"]) == ("time", "clock", '{"zone":"UTC"}')
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "+x")
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert all(event["item_id"] == output[event["output_index"]]["id"] for event in events if "item_id" in event)
    assert events[0]["response"]["output"] == [] and retrieve(http, response) == response
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 32
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 3


@pytest.mark.parametrize("way", ["items", "previous_response_id", "references"])
def test_our_output_comes_back_as_one_message(http, gateway, way):
    gateway.steps, gateway.finish = TURN, "tool_calls"
    first = create(http, tools=TOOLS, instructions="Only for this turn.")
    output = first["output"] if way == "items" else [{"id": item["id"]} for item in first["output"]]
    if way == "previous_response_id":
        second = create(http, input=RESULTS, previous_response_id=first["id"], instructions="Be brief.")
    else:
        second = create(http, input=[{"role": "user", "content": "Hi"}, *output, *RESULTS], instructions="Be brief.")
    calls = [
        {"id": "call_aaaaaaaaa", "function": {"name": "time__clock", "arguments": '{"zone":"UTC"}'}},
        {"id": "call_bbbbbbbbb", "custom": {"name": "patch", "input": "+x"}},
    ]
    assert gateway.conversation.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Let me look.", "reasoning": "Hmm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_aaaaaaaaa", "content": "Noon"},
        {"role": "tool", "tool_call_id": "call_bbbbbbbbb", "content": "Done"},
    ]
    listed, query = [], {"limit": 3, "order": "asc"}
    for has_more in (True, True, False):
        page = http.get(f"/v1/responses/{second['id']}/input_items", params=query).json()
        assert ResponseItemList.model_validate(page).has_more == has_more
        listed, query["after"] = listed + page["data"], page["last_id"]
    assert [item["type"] for item in listed] == ["message", *(item["type"] for item in first["output"] + RESULTS)]


def test_tools_are_flattened_and_the_searches_that_codex_offers_are_skipped(http, gateway):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "time"}]}
    more = [{"type": "additional_tools", "role": "developer", "tools": [CLOCK]}, {"role": "user", "content": "Hi"}]
    response = create(
        http, input=more, tools=[*TOOLS, {"type": "web_search"}, {"type": "tool_search"}], tool_choice=choice
    )
    use = gateway.conversation.tool_use
    assert use.tools == [
        Tool("time__clock", "About the tools named time__*: Tells time.", {"type": "object"}, strict=True),
        Tool("patch", custom=True, syntax="lark", grammar="start: /.+/"),
        Tool("clock", None, {"type": "object"}, strict=True),
    ]
    assert (use.choice, use.allowed, response["tools"]) == ("required", ["time__clock"], TOOLS)
    create(http, tools=TOOLS, tool_choice={"type": "custom", "name": "patch"})
    use = gateway.conversation.tool_use
    assert (use.choice, use.allowed, use.parallel) == ("required", ["patch"], False)


def test_sampling_a_format_and_an_effort_reach_the_request(http, gateway):
    text = {"format": {"type": "json_schema", "name": "place", "schema": {"type": "array"}, "strict": True}}
    response = create(http, text=text, reasoning={"effort": "low"}, temperature=0.5, max_output_tokens=20)
    params = gateway.requests[-1].params
    assert (params.temperature, params.max_tokens, gateway.conversation.thinking.effort) == (0.5, 20, "low")
    assert "array" in repr(params.structured_outputs) and response["text"] == text


def test_logprobs_are_those_of_the_texts_own_tokens(http, gateway):
    def token(spelling, *parts):
        position = TokenLogprobs(5, -1.0, 1, [(6, float("-inf"))])
        return Delta(0, parts, None, TokenEvent("", 0, 0, [5], [position], spellings={5: spelling, 6: b"x"}))

    gateway.steps = [token(b"Hm", Reasoning("Hm")), token(b"</think>"), token(b"\xc3"), token(b"\xa9", Text("é"))]
    gateway.steps += [token(b"!", Text("!")), token(b"</s>")]
    (part,) = stream(http, include=["message.output_text.logprobs"])[-1]["response"]["output"][1]["content"]
    assert bytes(byte for each in part["logprobs"] for byte in each["bytes"]).decode() == part["text"] == "é!"
    assert gateway.requests[-1].params.logprobs == 0


def test_a_reply_that_is_cut_fails_or_is_empty_says_so(http, gateway):
    gateway.steps, gateway.finish = TURN[:5], "length"
    cut = stream(http)[-1]
    assert (cut["type"], cut["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in cut["response"]["output"]] == ["completed", "completed", "incomplete"]
    gateway.steps = [*TURN[:5], Unavailable("Replicas keep failing.", 500)]
    *_, before, failed = stream(http)
    assert before["type"] == "response.function_call_arguments.delta"
    assert failed["response"]["error"] == {"code": "server_error", "message": "Replicas keep failing."}
    assert post(http).status_code == 500
    gateway.steps, gateway.finish = [], "stop"
    assert create(http)["output"][0]["content"][0]["text"] == ""


def test_a_silence_is_filled_with_numbered_events(http, gateway, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    gateway.steps = [0.05, Text("Hi")]
    assert [event["type"] for event in stream(http)].count("response.in_progress") > 1


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(http, gateway):
    items = [{"role": role, "content": f"{role} {n}"} for n in range(9) for role in ("user", "assistant")][:-1]
    gateway.most_messages = 4
    assert post(http, input=items).json()["error"]["code"] == "context_length_exceeded"
    create(http, input=items, instructions="Be brief.", truncation="auto")
    assert [each["content"] for each in gateway.conversation.messages] == [
        "Be brief.",
        "user 7",
        "assistant 7",
        "user 8",
    ]
    gateway.most_messages = 0
    assert post(http, input=items, truncation="auto").status_code == 400


def test_a_response_that_is_deleted_unstored_or_too_large_is_not_found(http, gateway):
    deleted, unstored = create(http, input="\ud7ff é"), create(http, store=False)
    assert http.delete(f"/v1/responses/{deleted['id']}").json()["deleted"]
    gateway.steps = [Text("a" * 300_000)]
    large = create(http)
    assert (deleted["store"], unstored["store"], large["store"]) == (True, False, False)
    for response in (deleted, unstored, large):
        path = f"/v1/responses/{response['id']}"
        answers = http.get(path), http.delete(path), http.post(f"{path}/cancel"), http.get(f"{path}/input_items")
        assert [answer.status_code for answer in answers] == [404] * 4
        assert post(http, previous_response_id=response["id"]).json()["error"]["code"] == "previous_response_not_found"


def test_a_reply_outlives_a_store_that_is_down(http, gateway, monkeypatch):
    async def down(*_):
        raise RayError

    monkeypatch.setattr(gateway, "call", down)
    assert not create(http)["store"] and not stream(http)[-1]["response"]["store"]
    assert post(http, previous_response_id="resp_1").status_code == 503
    assert gateway.open_replies == 0


def test_neither_a_chain_nor_references_get_past_the_body_limit(http, gateway):
    first = create(http, input="a" * 120_000)
    second = create(http, input="a" * 120_000, previous_response_id=first["id"])
    assert post(http, previous_response_id=second["id"]).status_code == 413
    gateway.steps = [Text("a" * 120_000)]
    reference = {"type": "item_reference", "id": create(http)["output"][0]["id"]}
    assert post(http, input=[reference] * 2).status_code == 413


def test_only_a_background_response_is_cancelled(http):
    path = f"/v1/responses/{create(http)['id']}"
    assert "close its connection" in http.post(f"{path}/cancel").json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "The input is empty"),
        ({"input": ["Hi"]}, "input.0: It must be an object"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "'web_search_call' is not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "no output item 'msg_1'"),
        ({"tools": [{"type": "code_interpreter"}]}, "runs no tools itself"),
        ({"tool_choice": {"type": "web_search"}}, "runs no tools itself"),
        ({"tool_choice": "any"}, "'none', 'auto' or 'required'"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "needs a syntax"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"text": {"format": {"type": "json_schema"}}}, "Write it as"),
        ({"conversation": "conv_1"}, "Use previous_response_id"),
        ({"background": True, "store": False}, "Set store to true"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(http, fields, message):
    response = post(http, **fields)
    assert response.status_code == 400 and message in response.json()["error"]["message"]
