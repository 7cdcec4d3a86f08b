"""LoRA adapters on a server. The first of `LORAS` is in its config, as `fixed`."""

import os
import shutil
import signal

import openai
import pytest

from kvferry.deployments.client import Client
from kvferry.engine import LLM, SamplingParams
from support.adapters import adapted
from support.models import random_prompt, tiny_chat_model
from trials.client import wait_for

pytestmark = pytest.mark.slow
ENGINE = {"num_kv_blocks": 400, "max_model_len": 512, "threads": 1}
PROMPT = random_prompt(40)
PARAMS = {"seed": 1, "max_tokens": 300, "ignore_eos": True, "logprobs": 0}
LORAS = [adapted("plain", "gemma2", seed)[0] for seed in range(3)]


@pytest.fixture(scope="module")
def expected():
    """The logprobs of each adapter's reply, which are the same bits on the CPU wherever it runs."""
    with LLM(tiny_chat_model("gemma2"), enable_lora=True, **ENGINE) as llm:
        outputs = llm.generate([PROMPT] * 3, SamplingParams(**PARAMS), lora_request=LORAS)
    return [[entry.logprob for each in out.outputs[0].logprobs for entry in each.values()] for out in outputs]


def begun(server, model):
    stream = server.stream(model=model, prompt=PROMPT["prompt_token_ids"], **PARAMS)
    wait_for(lambda: stream.pieces or stream.error, "the first token")
    return stream


def logprobs(stream):
    return stream.result()[0]["token_logprobs"]


def change(server, verb, **body):
    return server.http.post(f"/v1/{verb}_lora_adapter", json=body)


def test_every_api_chooses_an_adapter_by_its_name(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    base, fixed = client.models.list()
    assert (fixed.id, fixed.parent) == ("fixed", base.id) and client.models.retrieve("fixed") == fixed
    assert logprobs(begun(server, "fixed")) == expected[0] != logprobs(begun(server, base.id))
    messages, options = [{"role": "user", "content": "Hi"}], {"model": "fixed", "temperature": 0}
    chat = client.chat.completions.create(messages=messages, max_tokens=16, **options)
    response = client.responses.create(input="Hi", max_output_tokens=16, store=False, **options)
    body = {"messages": messages, "max_tokens": 16, "thinking": {"type": "adaptive"}, **options}
    message = server.http.post("/v1/messages", json=body).json()
    assert chat.model == response.model == message["model"] == "fixed"
    thought = chat.choices[0].message.reasoning  # the template leaves the model thinking
    assert thought and thought == response.output[0].content[0].text == message["content"][0]["thinking"]
    with Client(server.grpc_target) as grpc:
        assert grpc.generate(messages, max_tokens=16, **options).choices[0].reasoning == thought


def test_requests_go_to_the_replica_that_has_their_adapter(server):
    assert change(server, "load", lora_name="rare", lora_path=adapted("rslora", "gemma2")[0].lora_path).is_success
    first = begun(server, "rare")
    holder = wait_for(lambda: [each["id"] for each in server.serving() if each["running"]], "its replica to say so")
    second = server.stream(model="rare", prompt="Another prompt", **PARAMS)
    wait_for(lambda: sum(each["running"] for each in server.serving()) == 2, "both to run")
    assert [each["id"] for each in server.serving() if each["running"]] == holder
    assert first.result() and second.result()
    assert change(server, "unload", lora_name="rare").is_success


def test_mistakes_are_refused_with_their_cause(server, tmp_path):
    for verb, body, status, cause in (
        ("load", {"lora_name": "fixed", "lora_path": LORAS[1].lora_path}, 400, "load_inplace"),
        ("load", {"lora_name": "new", "lora_path": adapted()[0].lora_path}, 400, "another model"),
        ("load", {"lora_name": "new", "lora_path": str(tmp_path)}, 400, "no adapter_config.json"),
        ("load", {"lora_name": "new"}, 400, "lora_path"),
        ("unload", {"lora_name": "new"}, 404, "No adapter 'new'"),
    ):
        answer = change(server, verb, **body)
        assert answer.status_code == status and cause in answer.json()["error"]["message"]
    assert "model_not_found" in begun(server, "new").error


def test_a_stream_keeps_its_version_through_a_replacement_an_unloading_and_a_crash(server, expected, tmp_path):
    streams, folder = [], tmp_path / "adapter"
    for lora in LORAS[1:]:
        shutil.copytree(lora.lora_path, folder)
        assert change(server, "load", lora_name="mine", lora_path=str(folder), load_inplace=True).is_success
        shutil.rmtree(folder)
        streams.append(begun(server, "mine"))
    assert change(server, "unload", lora_name="mine").is_success
    before = server.counters()["resumes"]
    for replica in server.serving():
        os.kill(replica["pid"], signal.SIGKILL)
    assert all(stream.is_open for stream in streams)
    assert list(map(logprobs, streams)) == expected[1:]
    assert [stream.usage["prompt_tokens_details"]["cached_tokens"] for stream in streams] == [0, 0]
    wait_for(lambda: server.counters()["resumes"] == before + 2, "the resumptions to be counted")
    assert "model_not_found" in begun(server, "mine").error
    assert change(server, "unload", lora_name="fixed").is_success
    assert len(server.http.get("/v1/models").json()["data"]) == 1
