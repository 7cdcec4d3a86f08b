"""Real models think and call tools through a server. A reply that isn't what was asked for raises an error."""

import json
from typing import Any

from kvferry.deployments.bench.workloads import BenchError
from trials.client import Client, Json
from trials.servers import served

THINKER, CALLER = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
ENGINE = {"max_model_len": 2048, "kv_cache_size": "512MiB"}
BUDGET = 24  # a call has four times as much
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}


def thinking() -> None:
    system = {"role": "system", "content": "Think briefly."}  # in place of a long one of its template's
    with served(model=THINKER, engine=ENGINE) as client:
        call = _chat(
            client,
            [system, QUESTION],
            tools=[{"function": WEATHER | {"strict": True}}],
            thinking_token_budget=4 * BUDGET,
        )
        _expect(call.get("reasoning") and _arguments(call) == [{"city": "Paris"}], "thinking and then a call")
        question = {"role": "user", "content": 'What is the capital of Italy? Answer in JSON, with the key "city".'}
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        answer = _chat(client, [question], response_format=form, thinking_token_budget=BUDGET)
        _expect(answer.get("reasoning") and answer["reasoning_tokens"] <= BUDGET, "thinking within the budget")
        _expect(json.loads(answer["content"]) == {"city": "Rome"}, "an answer within the schema")


def tools() -> None:
    with served(model=CALLER, engine=ENGINE) as client:
        for strict in (True, False):
            offered = [{"type": "function", "function": WEATHER | {"strict": strict}}]
            call = _chat(client, [QUESTION], tools=offered)
            _expect(_arguments(call) == [{"city": "Paris"}], "a call")
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": '{"celsius": 23}'}
        _expect("23" in (_chat(client, [QUESTION, call, result], tools=offered)["content"] or ""), "the tool's result")


def _chat(client: Client, messages: list[Json], **more: Any) -> Json:
    body = {"messages": messages, "temperature": 0, "max_tokens": 400, **more}
    reply = client.http.post("/v1/chat/completions", json=body, timeout=900).raise_for_status().json()
    message: Json = reply["choices"][0]["message"] | reply["usage"]["completion_tokens_details"]
    print(json.dumps({key: value for key, value in message.items() if key != "reasoning_content"}), flush=True)
    return message


def _arguments(message: Json) -> list[Json]:
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def _expect(condition: object, what: str) -> None:
    if not condition:
        raise BenchError(f"The reply above doesn't have {what}.")
