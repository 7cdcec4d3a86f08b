import asyncio
import json
import shutil
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvferry.deployments.client import AsyncClient, Client
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.grpc.inference_pb2_grpc import InferenceStub
from support.servers import BIN, ROOT

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def rpc(server):
    with Client(server.grpc_target, api_key="sesame", timeout=120) as client:
        yield client


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert "Traceback" not in caught.value.details()
    return caught.value.code(), caught.value.details()


def test_text_ids_and_messages_give_what_http_does(server, rpc):
    sampling = {
        "n": 2,
        "seed": 5,
        "max_tokens": 12,
        "top_p": 0.9,
        "logit_bias": {2644: 3.0},
        "stop": "\n",
        "logprobs": 2,
    }
    expected = server.stream(prompt=PROMPT, **sampling).result()
    ids = rpc.tokenize(PROMPT)
    assert rpc.detokenize(ids) == PROMPT
    for prompt in (PROMPT, ids):
        reply, pieces = rpc.generate(prompt, **sampling), list(rpc.stream(prompt, **sampling))
        assert reply.usage == pieces[-1].usage and reply.usage.completion_tokens == expected[0]["usage"]
        for choice in reply.choices:
            streamed = "".join(part.text for piece in pieces for part in piece.choices if part.index == choice.index)
            assert choice.text == streamed == expected[choice.index]["text"]
            assert [each.chosen.logprob for each in choice.logprobs] == expected[choice.index]["token_logprobs"]
    (choice,) = rpc.generate(QUESTION, temperature=0, logprobs=0).choices
    assert "Paris" in choice.text and choice.finish_reason == pb.FINISH_REASON_STOP


def test_constraints_and_embeddings(server, rpc):
    assert rpc.generate(QUESTION, choice=["Lyon"]).choices[0].text == "Lyon"
    assert rpc.generate(QUESTION, regex="[0-9]{3}").choices[0].text.isdigit()
    assert json.loads(rpc.generate(QUESTION, json_schema={"const": {"a": 1}}).choices[0].text) == {"a": 1}
    expected = server.http.post("/v1/embeddings", json={"input": PROMPT}).json()["data"][0]["embedding"]
    assert rpc.embed(PROMPT) == rpc.embed([rpc.tokenize(PROMPT)]) == [expected]


def test_a_tool_loop_gives_what_http_does(server, rpc):
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    (choice,) = rpc.generate(QUESTION, **options).choices
    (call,) = choice.tool_calls
    (over_http,) = server.http.post("/v1/chat/completions", json={"messages": QUESTION} | options).json()["choices"]
    assert over_http["message"]["tool_calls"][0]["function"] == {"name": call.name, "arguments": call.arguments}
    assert (choice.finish_reason, choice.text, len(call.id)) == (pb.FINISH_REASON_TOOL_CALLS, "", 9)
    pieces = [each for piece in rpc.stream(QUESTION, **options) for part in piece.choices for each in part.tool_calls]
    assert len(pieces) > 2 and "".join(each.arguments for each in pieces) == call.arguments
    turns = [{"role": "assistant", "tool_calls": choice.tool_calls}]
    turns += [{"role": "tool", "tool_call_id": call.id, "content": "Hail"}]
    prompt = rpc.detokenize(rpc.tokenize(QUESTION + turns))
    assert call.arguments in prompt and "Hail" in prompt


def test_a_prompt_is_scored_as_over_http(server, rpc):
    body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1}
    expected = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
    (choice,) = rpc.generate(PROMPT, max_tokens=0, prompt_logprobs=1).choices
    assert [each.chosen.logprob for each in choice.prompt_logprobs] == expected[1:] and not choice.token_ids
    assert [len(each.top) for each in choice.prompt_logprobs] == [1] * 4


def test_bad_words_truncation_and_a_grammar(rpc):
    assert "Paris" not in rpc.generate(PROMPT, temperature=0, max_tokens=1, bad_words=["Paris"]).choices[0].text
    assert rpc.generate(PROMPT, max_tokens=1, truncate_prompt_tokens=2, priority=-1).usage.prompt_tokens == 2
    assert rpc.generate(PROMPT, grammar='root ::= "Lyon"').choices[0].text == "Lyon"


def test_the_async_client(server, rpc):
    async def use():
        async with AsyncClient(server.grpc_target, api_key="sesame") as client:
            ids = await client.tokenize(QUESTION)
            whole = (await client.generate(ids, temperature=0)).choices[0].text
            streamed = "".join(
                [part.text async for piece in client.stream(ids, temperature=0) for part in piece.choices]
            )
            return await client.detokenize(ids), whole, streamed, await client.embed(["a"])

    prompt, whole, streamed, vectors = asyncio.run(use())
    assert "France?" in prompt and whole == streamed and "Paris" in whole and vectors == rpc.embed("a")


@pytest.mark.parametrize(
    ("prompt", "sampling", "code", "words"),
    [
        ("", {}, "INVALID_ARGUMENT", "empty"),
        ([49152], {}, "INVALID_ARGUMENT", "outside the vocabulary"),
        (PROMPT, {"top_p": float("nan")}, "INVALID_ARGUMENT", "top_p"),
        ([{"role": "king", "content": "x"}], {}, "INVALID_ARGUMENT", "role"),
        (PROMPT, {"regex": "("}, "INVALID_ARGUMENT", "constraint"),
        (QUESTION, {"tool_choice": "any"}, "INVALID_ARGUMENT", "none, auto, required"),
        (QUESTION, {"tools": [{"name": "f", "parameters": [1]}]}, "INVALID_ARGUMENT", "a JSON object"),
        (PROMPT, {"prompt_logprobs": 99}, "INVALID_ARGUMENT", "max_logprobs"),
        ("word " * 1_000_000, {}, "INVALID_ARGUMENT", "maximum context length is 2048"),
        ("word " * 4_000_000, {}, "RESOURCE_EXHAUSTED", "max_body_size"),
    ],
    ids=["empty", "id", "nan", "role", "regex", "choice", "schema", "scores", "5 MB", "20 MB"],
)
def test_errors_have_their_status_codes(rpc, prompt, sampling, code, words):
    for call in (lambda: rpc.generate(prompt, **sampling), lambda: list(rpc.stream(prompt, **sampling))):
        status, details = failure(call)
        assert status.name == code and words in details


def test_another_model_or_an_unknown_field_is_refused(server):
    with grpc.insecure_channel(server.grpc_target) as channel:
        generate, key = InferenceStub(channel).Generate, [("authorization", "Bearer sesame")]
        assert failure(lambda: generate(pb.GenerateRequest(text="a", model="x"), metadata=key))[0].name == "NOT_FOUND"
        newer = pb.GenerateRequest(text="a", sampling=pb.Sampling.FromString(b"\x98\x06\x01"))  # field 99
        assert "doesn't know" in failure(lambda: generate(newer, metadata=key))[1]


@pytest.mark.parametrize("key", ["", "wrong"])
def test_the_key_guards_every_method_but_health(server, key):
    with Client(server.grpc_target, api_key=key) as stranger:
        for call in (stranger.generate, lambda text: list(stranger.stream(text)), stranger.embed, stranger.tokenize):
            assert failure(lambda: call("a"))[0].name == "UNAUTHENTICATED"  # noqa: B023
        assert failure(lambda: stranger.detokenize([5]))[0].name == "UNAUTHENTICATED"
    with grpc.insecure_channel(server.grpc_target) as channel:
        health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
        assert health.Check(health_pb2.HealthCheckRequest()).status == serving
        assert next(health.Watch(health_pb2.HealthCheckRequest(service="kvferry.v1.Inference"))).status == serving
        assert failure(lambda: health.Check(health_pb2.HealthCheckRequest(service="other")))[0].name == "NOT_FOUND"


def test_a_deadline_or_a_cancellation_frees_the_blocks(server, rpc):
    with Client(server.grpc_target, api_key="sesame", timeout=0.5) as hasty:
        for call in (lambda: hasty.generate(PROMPT, **ENDLESS), lambda: list(hasty.stream(PROMPT, **ENDLESS))):
            assert failure(call)[0].name == "DEADLINE_EXCEEDED"
            server.wait_until_idle(seconds=10)
    stream = rpc.stream(PROMPT, **ENDLESS)
    assert next(stream).choices and server.held_blocks() is None
    stream.close()
    server.wait_until_idle(seconds=10)


def test_grpcurl_works_by_reflection(server):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not on PATH")

    def grpcurl(key, *arguments):
        command = [
            "grpcurl",
            "-plaintext",
            "-H",
            f"authorization: Bearer {key}",
            "-d",
            body,
            server.grpc_target,
            *arguments,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    body = json.dumps({"text": PROMPT, "sampling": {"temperature": 0, "max_tokens": 1}})
    assert "kvferry.v1.Inference" in grpcurl("sesame", "list").stdout
    assert json.loads(grpcurl("sesame", "kvferry.v1.Inference/Generate").stdout)["choices"][0]["text"] == " Paris"
    assert "Unauthenticated" in grpcurl("wrong", "kvferry.v1.Inference/GenerateStream").stderr


def test_kvferry_chat(server):
    def chat(*arguments, typed=None):
        command = [
            BIN / "kvferry",
            "chat",
            "--target",
            server.grpc_target,
            "--temperature",
            "0",
            "--max-tokens",
            "30",
            *arguments,
        ]
        return subprocess.run(command, input=typed, capture_output=True, text=True)

    assert "Paris" in chat("--api-key", "sesame", QUESTION[0]["content"]).stdout
    assert (
        chat("--api-key", "sesame", typed="My name is Bartholomew.\n\nWhat is my name?\n")
        .stdout.rstrip()
        .count("Bartholomew")
        >= 1
    )
    refused = chat("Hello")
    assert refused.returncode == 1 and "--api-key" in refused.stderr and "Traceback" not in refused.stderr


def test_the_client_imports_neither_torch_nor_ray():
    code = "import sys, kvferry.deployments.client, kvferry.deployments.cli; print({'torch', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_stubs_are_current(tmp_path):
    subprocess.run([ROOT / "scripts" / "make-stubs", tmp_path], check=True)
    made = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert made == {path.name: path.read_text() for path in (ROOT / "deployments" / "grpc").glob("*_pb2*")}
