"""Structured output, tools, embeddings and the key, through the `openai` client."""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest
import torch

ASK = {"model": "smollm2", "messages": [{"role": "user", "content": "What is the weather in Paris?"}], "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    days: int = pydantic.Field(ge=1, le=7)


TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}},
    {"type": "function", "function": {"name": "clock"}},
]


def test_structured_output(client):
    assert client.chat.completions.parse(**ASK, response_format=Weather).choices[0].message.parsed.city == "Paris"
    closing = {"18219": 3, "23597": 3, "109": 3}
    (choice,) = client.chat.completions.create(
        **ASK, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=200
    ).choices
    assert isinstance(json.loads(choice.message.content), dict)
    (choice,) = client.chat.completions.create(
        **ASK, extra_body={"structured_outputs": {"choice": ["Sun", "Rain"]}}
    ).choices
    assert choice.message.content in ("Sun", "Rain") and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"type": "array", "uniqueItems": True},
        {"$ref": "#"},
        {"enum": ["x" * 300_000]},
        {"allOf": [{"anyOf": [{"properties": {f"p{row}": {"const": n}}} for n in range(8)]} for row in range(12)]},
    ],
    ids=["invalid", "unsupported", "circular", "large", "costly"],
)
def test_a_bad_schema_is_a_400_and_disturbs_no_stream(server, client, schema):
    bystander = server.stream(prompt="Hello", max_tokens=20, ignore_eos=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(
            **ASK, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        )
    assert refusal.value.param == "response_format" and bystander.result()[0]["usage"] == 20


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "clock"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"clock"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_tool_call_is_the_same_streamed_or_not(client, choice, names):
    request = ASK | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 80}
    (whole,) = client.chat.completions.create(**request).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None) and call.function.name in names
    assert (
        Weather.model_validate_json(call.function.arguments)
        if call.function.name == "weather"
        else call.function.arguments == "{}"
    )
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    first, *rest = [each for part in parts for each in part.delta.tool_calls or ()]
    assert (first.index, first.function.name) == (0, call.function.name) and not any(each.id for each in rest)
    assert "".join(each.function.arguments for each in (first, *rest)) == call.function.arguments
    assert len(rest) > 2 or call.function.name == "clock"
    assert parts[-1].finish_reason == "tool_calls" and not any(part.delta.content for part in parts)


def test_auto_finds_a_call_in_free_text_and_none_does_not(server, client):
    # This model is too small to call tools unbidden, so a constraint stands in for its will.
    text = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    request = ASK | {"tools": TOOLS, "extra_body": {"structured_outputs": {"choice": [text]}}}
    assert client.chat.completions.create(**request).choices[0].message.tool_calls[0].function.name == "clock"
    unparsed = client.chat.completions.create(**request, tool_choice="none").choices[0].message
    assert (unparsed.content, unparsed.tool_calls) == (text, None)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    for tools in (TOOLS, strict):
        assert client.chat.completions.create(**ASK, tools=tools, max_tokens=5).usage.completion_tokens == 5


def test_calls_and_their_results_reach_the_prompt(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Hail"},
    ]
    tokens = server.http.post("/tokenize", json={"messages": ASK["messages"] + turns, "tools": TOOLS}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert all(part in prompt for part in ('"name": "clock"', '"arguments": {"city": "Rome"}', "Hail"))


def test_embeddings_as_floats_or_base64(client):
    request = {"model": "smollm2", "input": ["A cat sat on the mat.", "A kitten lay on the rug.", "import numpy as np"]}
    decoded, floats = client.embeddings.create(**request), client.embeddings.create(**request, encoding_format="float")
    assert [each.embedding for each in decoded.data] == [each.embedding for each in floats.data]
    cat, kitten, code = vectors = torch.tensor([each.embedding for each in floats.data])
    assert vectors.shape == (3, 576) and vectors.norm(dim=1).tolist() == pytest.approx([1] * 3)
    assert cat @ kitten > cat @ code and floats.usage.prompt_tokens > 15
    for bad in ({"dimensions": 7}, {"input": [""]}, {"input": [5] * 2049}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(**request | bad)


def test_the_key_guards_every_route_but_two(server, client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sesam").models.list()
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods] + [
        ("get", "/docs"),
        ("get", "/openapi.json"),
    ]
    for headers in (
        {},
        {"Authorization": "Bearer wrong"},
        {"Authorization": "sesame"},
        {"Authorization": "Bearer é".encode()},
    ):
        with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as stranger:
            statuses = {path: stranger.request(method, path).status_code for method, path in routes}
        assert {path: status for path, status in statuses.items() if status != 401} == {"/health": 200, "/status": 200}


def test_prompts_and_the_key_stay_out_of_the_log(server):
    for body in ({"max_tokens": 1}, {"top_p": 7}, {"max_tokens": 9999}):
        server.http.post("/v1/completions", json={"prompt": "my secret plan"} | body)
    assert "is serving" in server.process.log()
    assert "secret plan" not in server.process.log() and "sesame" not in server.process.log()
