import asyncio
import json
import os
import random
import signal
import socket
import time

import httpx
import openai
import pytest

from kvferry.engine import LLM, SamplingParams
from support.models import SMOLLM
from trials.client import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

LIMIT = 2048
P = {"prompt": "The capital of France is"}
CAT = P | {"logit_bias": {"2644": 100}}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = P | {"max_tokens": 2000, "ignore_eos": True}


def post(server, body, route="/v1/completions"):
    return server.http.post(route, json={"temperature": 0} | body if route.startswith("/v1") else body)


def complete(server, **body):
    """The unstreamed reply, once the streamed one has been seen to add up to it."""
    whole = post(server, body).raise_for_status().json()
    streamed = server.stream(**{"temperature": 0} | body).result()
    assert [
        (each["text"], each["finish_reason"], whole["usage"]["completion_tokens"]) for each in whole["choices"]
    ] == [(each["text"], each["finish_reason"], each["usage"]) for _, each in sorted(streamed.items())]
    return whole


def text(server, **body):
    return complete(server, **body)["choices"][0]["text"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and "Traceback" not in error["message"]
    return error


def test_the_openai_client_chats_streamed_or_not(client):
    request = {"model": client.models.list().data[0].id, "messages": QUESTION, "temperature": 0}
    reply = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * reply.usage.completion_tokens
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_the_openai_client_completes_several_prompts_with_several_choices(client):
    reply = client.completions.create(
        model="smollm2", prompt=["One, two,", "The opposite of hot is"], n=2, max_tokens=1, temperature=0, echo=True
    )
    assert [(each.index, each.text) for each in reply.choices] == list(
        enumerate(["One, two, three"] * 2 + ["The opposite of hot is cold"] * 2)
    )
    assert reply.usage.completion_tokens == 4
    with pytest.raises(openai.NotFoundError, match="Use 'smollm2'"):
        client.completions.create(model="gpt-4", prompt="Hi")


def test_incremental_decoding(server):
    assert text(server, **CAT, max_tokens=2) == " cat cat"
    special = P | {"logit_bias": {"1": 100}, "max_tokens": 2}
    assert text(server, **special, skip_special_tokens=False) == "<|im_start|><|im_start|>"
    assert text(server, **special) == ""
    # The penalty makes it take the tokens of one character in turn.
    parts = post(server, {"prompt": "🙂"}, "/tokenize").json()["tokens"]
    bias = {token: 100 - 30 * place for place, token in enumerate(parts)}
    assert len(parts) > 1
    assert text(server, **P, logit_bias=bias, max_tokens=len(parts), repetition_penalty=100) == "🙂"


def test_a_stop_across_tokens(server):
    reply = complete(server, **CAT, stop=["t ca"], max_tokens=1000)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (" ca", "stop")
    assert reply["usage"]["completion_tokens"] == 2
    server.wait_until_idle(seconds=5)


@pytest.mark.parametrize(
    "ending", [CAT | {"stop": ["cat"]}, CAT | {"stop_token_ids": [2644]}, P | {"logit_bias": {"2": 100}}], ids=str
)
def test_min_tokens_against_every_way_of_stopping(server, ending):
    reply = complete(server, **ending, min_tokens=5)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (6, "stop")


def test_the_edge_of_the_context(server):
    assert complete(server, prompt=[5] * (LIMIT - 1), max_tokens=1)["usage"]["completion_tokens"] == 1
    error = refusal(post(server, {"prompt": [5] * LIMIT, "max_tokens": 1}))
    assert str(LIMIT) in error["message"] and str(LIMIT + 1) in error["message"]
    assert refusal(post(server, {"prompt": "word " * 1_000_000}))["code"] == error["code"] == "context_length_exceeded"


def test_long_after_short(server):
    for length in (16, 1024):
        assert (
            complete(server, prompt=list(range(1, length + 1)), min_tokens=16, max_tokens=16)["usage"][
                "completion_tokens"
            ]
            == 16
        )


def test_the_last_id_of_the_vocabulary_is_accepted(server):
    assert text(server, prompt=[49151], logit_bias={"49151": 1}, stop_token_ids=[49151], max_tokens=2)


BAD_BODIES = [
    *[({"prompt": [token]}, "prompt") for token in (49152, -1)],
    *[(P | {"logit_bias": {str(token): 1}}, "logit_bias") for token in (49152, -1)],
    *[(P | {"stop_token_ids": [token]}, "stop_token_ids") for token in (49152, -1)],
    *[({"prompt": empty}, "prompt") for empty in ("", [""], [], [[]], None, 7, ["a", 7], [1.5], [True])],
    *[(P | {key: value}, key) for key, value in [("seed", 2**64), ("top_k", 0.5), ("temperature", -1), ("top_p", -1)]],
    *[
        (P | {key: value}, key)
        for key, value in [("n", 0), ("n", 10**6), ("logprobs", 99), ("stop", [""]), ("temprature", 1)]
    ],
    (P | {"max_tokens": LIMIT}, "prompt"),
    (P | {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
]


def test_bad_requests_get_a_400_and_disturb_no_other(server):
    body = P | {"max_tokens": 150, "ignore_eos": True, "seed": 1, "logprobs": 0}
    expected, bystander = server.stream(**body).result(), server.stream(**body)
    for stream in (False, True):
        assert [refusal(post(server, bad | {"stream": stream}))["param"] for bad, _ in BAD_BODIES] == [
            param for _, param in BAD_BODIES
        ]
    for raw in (
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 100_000,
    ):
        refusal(server.http.post("/v1/completions", content=raw, headers={"Content-Type": "application/json"}))
    refusal(server.http.get("/v1/nothing"), 404)
    assert bystander.result() == expected


def test_a_tiny_temperature_is_greedy(server):
    assert text(server, **P, temperature=1e-30) == text(server, **P)


def test_several_choices_differ_and_repeat(server):
    choices = complete(server, **P, n=3, seed=7, temperature=1)["choices"]
    assert len({each["text"] for each in choices}) == 3
    assert all(each["finish_reason"] in ("stop", "length") for each in choices)


def test_scoring(server):
    (choice,) = complete(server, prompt=[19556, 905], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert choice["text"] == "Hello world" and choice["logprobs"]["tokens"] == ["Hello", " world"]
    first, second = choice["logprobs"]["token_logprobs"]
    assert first is None and -20 < second < 0 and choice["logprobs"]["text_offset"] == [0, 5]


def test_the_prefix_cache_changes_no_result(server):
    prompts = [list(range(700, 732))] * 2 + [list(range(700, 733))]
    served = [server.stream(prompt=prompt, temperature=0, max_tokens=8, logprobs=0).wait() for prompt in prompts]
    assert [each.usage["prompt_tokens_details"]["cached_tokens"] for each in served] == [0, 16, 32]
    with LLM(SMOLLM, enable_prefix_caching=False, max_model_len=64) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], SamplingParams(temperature=0, max_tokens=8, logprobs=0)
        )
    for stream, output in zip(served, outputs, strict=True):
        assert stream.result()[0]["text"] == output.outputs[0].text
        assert stream.result()[0]["token_logprobs"] == [
            entry.logprob for each in output.outputs[0].logprobs for entry in each.values()
        ]


def test_cache_salt_keeps_prefixes_apart(server):
    replies = [
        post(server, {"prompt": list(range(900, 1000)), "max_tokens": 1, "cache_salt": salt}).json() for salt in "aba"
    ]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 96]


def test_disconnects_free_their_blocks(server):
    async def hang_up(number):
        body = json.dumps(ENDLESS | {"stream": number % 2 == 0}).encode()
        await asyncio.sleep(number * 0.005)
        _, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        await asyncio.sleep(random.Random(number).uniform(0, 0.05))
        writer.close()

    async def crowd():
        await asyncio.gather(*map(hang_up, range(200)))

    before = server.counters()["generated_tokens"]
    asyncio.run(crowd())
    with pytest.raises(httpx.TimeoutException):  # and one that has surely begun
        server.http.post("/v1/completions", json=ENDLESS, timeout=3)
    server.wait_until_idle(seconds=15)
    assert server.counters()["generated_tokens"] > before


def test_a_disconnect_is_noticed_when_the_body_came_after_the_headers(server):
    body = json.dumps(ENDLESS).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    before = server.counters()["generated_tokens"]
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        time.sleep(0.3)
        connection.sendall(body)
        wait_for(lambda: server.counters()["generated_tokens"] > before, "a first token")
    server.wait_until_idle()
    assert server.counters()["generated_tokens"] - before < ENDLESS["max_tokens"]


def test_content_as_text_parts_in_every_role(server):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Name a\ncolour.")]
    plain = [{"role": role, "content": words} for role, words in turns]
    parts = [
        {"role": role, "content": [{"type": "text", "text": line} for line in words.split("\n")]}
        for role, words in turns
    ]
    one, other = (
        post(server, {"messages": each, "max_tokens": 8}, "/v1/chat/completions").json() for each in (plain, parts)
    )
    assert one["choices"] == other["choices"] and one["usage"]["prompt_tokens"] == other["usage"]["prompt_tokens"]
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    assert "text only" in refusal(post(server, {"messages": image}, "/v1/chat/completions"))["message"]


def test_null_fields_count_as_absent(server):
    nulls = dict.fromkeys(["temperature", "stop", "seed", "max_tokens", "tools"]) | {"messages": QUESTION, "top_k": 1}
    assert "Paris" in post(server, nulls, "/v1/chat/completions").json()["choices"][0]["message"]["content"]
    assert refusal(post(server, nulls | {"max_tokens": -5}, "/v1/chat/completions"))["param"] == "max_tokens"


def test_a_stream_ends_with_its_finish_then_usage_then_done(server):
    body = {"messages": QUESTION, "stream": True, "stream_options": {"include_usage": True}}
    *_, finish, usage, done = (
        line.removeprefix("data: ") for line in post(server, body, "/v1/chat/completions").iter_lines() if line
    )
    assert json.loads(finish)["choices"][0]["finish_reason"] == "stop"
    assert json.loads(usage)["choices"] == [] and json.loads(usage)["usage"]["completion_tokens"] > 0
    assert done == "[DONE]"


def test_a_form_post_is_told_which_content_type_to_use(server):
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post("/tokenize", content=json.dumps(P), headers=as_curl_sends_it)
    assert "Content-Type: application/json" in refusal(response)["message"]


def test_the_small_routes(server):
    assert post(server, {"prompt": "Hello world"}, "/tokenize").json() == {
        "tokens": [19556, 905],
        "count": 2,
        "max_model_len": LIMIT,
    }
    chat = post(server, {"messages": QUESTION}, "/tokenize").json()["tokens"]
    assert (
        post(server, {"tokens": chat}, "/detokenize")
        .json()["prompt"]
        .endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    )
    refusal(post(server, {"tokens": [49152]}, "/detokenize"))
    assert server.http.get("/v1/models/smollm2").json()["max_model_len"] == LIMIT
    assert server.http.get("/version").json()["version"][0].isdigit()
    assert "/v1/completions" in server.http.get("/openapi.json").json()["paths"]
    assert "openapi.json" in server.http.get("/docs").text
    (replica,) = server.cluster()["replicas"]
    assert replica["blocks"]["total"] == sum(replica["blocks"][kind] for kind in ("free", "cached", "held"))


def test_with_the_manager_paused_streams_spend_their_lease_and_nothing_is_admitted(server):
    body = P | {"max_tokens": 200, "ignore_eos": True, "seed": 3, "logprobs": 0}
    expected, manager = server.stream(**body).result(), server.cluster()["cache_manager"]["pid"]
    running = server.stream(**body)
    wait_for(lambda: running.pieces, "the first token")
    os.kill(manager, signal.SIGSTOP)
    try:
        paused, waiting = time.monotonic(), server.stream(**P, max_tokens=2)
        wait_for(lambda: time.monotonic() - running.times[-1] > 2, "the lease to be spent")
        assert sum(moment > paused for moment in running.times) >= 8
        assert running.is_open and not waiting.pieces
    finally:
        os.kill(manager, signal.SIGCONT)
    assert running.result() == expected and waiting.result()[0]["usage"] == 2
