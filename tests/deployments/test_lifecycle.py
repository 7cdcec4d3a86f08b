"""One server from its first seconds to its last. The tests run in order."""

import signal
import sys
import time

import pytest
import yaml

from support.leftovers import Leftovers, name_of
from support.models import random_prompt, tiny_chat_model
from support.servers import ROOT, config_file, launched
from trials.client import wait_for

pytestmark = pytest.mark.slow
PROMPT = random_prompt(161, 0)["prompt_token_ids"]
BODY = {"prompt": PROMPT, "seed": 1, "ignore_eos": True, "logprobs": 0}
ENDLESS = BODY | {"max_tokens": 8000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lifecycle")


@pytest.fixture(scope="module")
def server(folder):
    config = config_file("cpu-beside-gpu.yaml")
    args = config["applications"][0]["args"]
    args |= {"model": str(tiny_chat_model("gemma2")), "shutdown_grace_s": 12}
    args["cache"] = {"disk_dir": str(folder / "kv"), "disk_size": "64MiB"}
    args["pools"]["gpu"] |= {"min_replicas": 1}
    for pool in args["pools"].values():
        pool |= {"device": "cpu", "threads": 1, "kv_cache_size": "64MiB"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    env = {"GATE": str(folder / "gate"), "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'scripts'}"}
    with launched(folder / "config.yaml", command=[sys.executable, "-m", "support.gated", "serve"], env=env) as server:
        yield server


def started(server, **body):
    stream = server.stream(**body)
    wait_for(lambda: stream.pieces or stream.error, "the first token")
    assert stream.error is None
    return stream


def processes(server, name):
    return [each for each in server.process.family() if (name_of(each) or "").startswith(name)]


def test_the_overflow_pool_answers_while_the_other_starts_and_then_hands_over_its_stream(server, folder):
    assert [each["pool"] for each in server.serving()] == ["cpu"]
    stream = started(server, **BODY, max_tokens=1000)
    (folder / "gate").touch()
    wait_for(lambda: server.counters()["migrations"] or not stream.is_open, "the stream to move")
    assert {each["pool"]: each["running"] + each["waiting"] for each in server.serving()} == {"cpu": 0, "gpu": 1}
    wait_for(lambda: server.counters()["transferred_blocks"], "its KV to follow")
    counters = server.counters()
    assert (counters["prefill_tokens"], counters["recomputed_tokens"], counters["resumes"]) == (len(PROMPT), 0, 0)
    assert server.stream(**BODY, max_tokens=1000).result() == stream.result()
    server.wait_until_idle()


def test_a_stream_outlives_the_controller_and_the_reload_of_its_proxy(server):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        lines, old = response.iter_lines(), processes(server, "haproxy")
        next(lines)
        (controller,) = processes(server, "ray::ServeContr")
        controller.kill()
        wait_for(lambda: set(processes(server, "haproxy")) - set(old), "the proxy to reload")
        sent = server.counters()["generated_tokens"]
        reloaded = time.monotonic()
        while time.monotonic() < reloaded + 3:
            assert '"error"' not in next(lines)
        assert server.counters()["generated_tokens"] > sent
    # The old process is ended when this time is up, whatever it carries.
    (config,) = Leftovers(server.process).folder.rglob("haproxy.cfg")
    assert "hard-stop-after 604800s" in config.read_text()
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("name", "fault"), [("haproxy", signal.SIGKILL), ("haproxy", signal.SIGSTOP), ("ray::HAProxy", signal.SIGKILL)]
)
def test_a_dead_or_frozen_proxy_is_replaced(server, name, fault):
    wait_for(lambda: len(processes(server, "haproxy")) == 1, "the last reload to end")
    (proxy,), (victim,) = processes(server, "haproxy"), processes(server, name)
    victim.send_signal(fault)
    wait_for(lambda: not name_of(proxy), "the proxy to end")
    wait_for(server.is_healthy, "another proxy")
    assert server.stream(**BODY, max_tokens=4).result()


def test_sigterm_lets_streams_end_within_the_grace_and_then_saves_their_blocks(server, folder):
    expected = server.stream(**BODY, max_tokens=150).result()
    endless, short = started(server, **ENDLESS), started(server, **BODY, max_tokens=150)
    leftovers = Leftovers(server.process)
    assert not list(folder.rglob("*.kvu"))
    server.process.popen.terminate()
    wait_for(lambda: server.http.get("/health").status_code == 503, "the server to turn unready", 10)
    refusal = server.http.post("/v1/completions", json=BODY)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "server_stopping")
    assert short.result() == expected and endless.is_open
    assert "outlasted its 12 s" in endless.wait().error
    assert server.process.popen.wait(90) == 0
    assert len(list(folder.rglob("*.kvu"))) >= (len(PROMPT) + 150) // 16
    leftovers.wait_until_gone()
