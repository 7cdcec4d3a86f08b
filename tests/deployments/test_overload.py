"""A tiny model behind low limits."""

import json
import socket
import subprocess

import grpc
import httpx
import psutil
import pytest
import yaml

from kvferry.deployments.client import Client
from support.models import tiny_chat_model
from support.servers import BIN, config_file, launched
from trials.client import wait_for

pytestmark = pytest.mark.slow

LIMITS = {
    "max_queue": 6,
    "max_prompts": 5,
    "max_n": 64,
    "max_choices": 70,
    "max_unread_tokens": 3000,
    "max_body_size": "1MiB",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config, path = config_file("smollm2.yaml"), tmp_path_factory.mktemp("config") / "config.yaml"
    engine = {"max_num_seqs": 64, "kv_cache_size": "512MiB", "threads": 1}
    config["applications"][0]["args"] = {"model": str(tiny_chat_model("gemma2")), "engine": engine, "limits": LIMITS}
    path.write_text(yaml.safe_dump(config))
    with launched(path) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"prompt": ["a"] * 6}, "max_prompts"),
        ({"n": 65}, "max_n"),
        ({"prompt": ["a"] * 2, "n": 36}, "max_choices"),
        ({"stop": ["a"] * 65}, "max_stop_strings"),
        ({"stop": "a" * 1025}, "max_stop_length"),
        ({"logprobs": 21}, "max_logprobs"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "max_schema_size"),
        ({"metadata": json.loads("[" * 64 + "]" * 64)}, "max_json_depth"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_input_past_a_limit_is_refused_with_the_settings_name(server, body, key):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | body)
    assert response.status_code == 400 and f"limits.{key}" in response.json()["error"]["message"]


def test_a_system_message_fits_a_template_with_gemma_2s_rules(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    folded, params = [{"role": "user", "content": "Be brief.\n\nHi"}], {"max_tokens": 8, "temperature": 0}
    replies = [
        server.http.post("/v1/chat/completions", json={"messages": each} | params) for each in (messages, folded)
    ]
    assert replies[0].json()["choices"] == replies[1].json()["choices"]
    with Client(server.grpc_target) as client:
        assert (
            client.generate(messages, **params).choices[0].text == replies[1].json()["choices"][0]["message"]["content"]
        )


def test_a_template_that_still_refuses_gives_a_400_with_its_reason(server):
    messages = [{"role": "user", "content": "Hi", "name": "Nobody"}]
    response = server.http.post("/v1/chat/completions", json={"messages": messages})
    assert response.status_code == 400 and "talks to somebody" in response.json()["error"]["message"]


def test_a_large_body_is_refused_with_or_without_a_length(server):
    large = json.dumps({"prompt": "a" * (1 << 20)}).encode()
    for content in (large, iter([large])):
        assert server.http.post("/v1/completions", content=content).status_code == 413


def test_a_full_queue_is_a_429_until_it_has_room(server):
    body = {"prompt": "a", "n": 64, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as hog:
        lines = hog.iter_lines()
        next(lines)
        queued = [server.stream(prompt=["a"] * 3, max_tokens=1) for _ in range(2)]
        wait_for(lambda: server.cluster()["queued"] == 6 and server.serving()[0]["waiting"] == 6, "the queue to fill")
        for stream in (False, True):
            refused = server.http.post("/v1/completions", json={"prompt": [5], "stream": stream})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        with Client(server.grpc_target) as client, pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            client.generate("a")
    assert [len(stream.result()) for stream in queued] == [3, 3]
    assert server.cluster()["queued"] == 0


def test_a_reader_that_stalls_has_its_request_ended(server):
    body = json.dumps(
        {"prompt": "a", "n": 64, "max_tokens": 8000, "ignore_eos": True, "logprobs": 20, "stream": True}
    ).encode()
    before = server.counters()["generated_tokens"]
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
            + body
        )
        wait_for(lambda: server.counters()["generated_tokens"] > before, "it to start")
        server.wait_until_idle(seconds=120)
        assert server.counters()["generated_tokens"] - before < 64 * 8000 / 4
        assert b"read too slowly" in connection.makefile("rb").read()[-500:]


@pytest.mark.extended
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [BIN / "schemathesis", "run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
    command += ["--max-examples", "20", "--seed", "1", "--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    done = subprocess.run([*command, "--request-timeout", "100"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]


def test_ctrl_c_leaves_no_process(server):
    """The module's last test: it ends the server."""
    family = server.process.family()
    assert len(family) > 8 and server.process.interrupt() == 0
    assert [each for each in psutil.wait_procs(family, timeout=5)[1] if each.status() != psutil.STATUS_ZOMBIE] == []
