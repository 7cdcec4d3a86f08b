"""The request log, the metrics and the traces of a server with two of each part, and a burst against it."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.grpc.inference_pb2_grpc import InferenceStub
from support.models import tiny_chat_model
from support.servers import config_file, launched
from trials.client import wait_for
from trials.overload import oversized

pytestmark = pytest.mark.slow

SECRET = "swordfish"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3, "ignore_eos": True}
ENDLESS = {"prompt": SECRET, "max_tokens": 8000, "ignore_eos": True, "stream": True}
MAX_QUEUE = 300


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, number):
        """Its spans, once the request's own has come, which is the last."""

        def spans():
            return [span for span in self.spans if span.trace_id == number.to_bytes(16)]

        wait_for(lambda: any(span.name == "llm_request" for span in spans()), "the spans", 30)
        return spans()


@pytest.fixture(scope="module")
def collector():
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    collector.url = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield collector
    listener.stop(None)


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    config, path = config_file("smollm2.yaml"), tmp_path_factory.mktemp("config") / "config.yaml"
    config["applications"][0]["args"] = {
        "model": str(tiny_chat_model("gemma2")),
        "served_model_name": "tiny",
        "engine": {"max_num_seqs": 8, "kv_cache_size": "256MiB", "threads": 1},
        "pools": {"main": {"min_replicas": 2}},
        "frontend_replicas": 2,
        "limits": {"max_queue": MAX_QUEUE},
    }
    path.write_text(yaml.safe_dump(config))
    flags = ["--request-log", "json", "--otlp-traces-endpoint", collector.url]
    with launched(path, *flags, api_key="sesame", env={"OTEL_BSP_SCHEDULE_DELAY": "200"}) as server:
        wait_for(lambda: all(len(server.serving()) == 2 for _ in range(6)), "both replicas")
        yield server


def lines(server):
    return [json.loads(text) for text in re.findall(r'\{"time":.*"moves":.*\]\}', server.process.log())]


def line_of(server, name):
    (line,) = wait_for(lambda: [line for line in lines(server) if line["id"] == name], f"the line of {name}", 30)
    return line


def traceparent(number):
    return f"00-{number:032x}-{7:016x}-01"


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("model_name") for sample in samples} == {"tiny"}
    return {(each.name.removeprefix("kvferry_"), *each.labels.values()): each.value for each in samples}


@pytest.mark.parametrize(
    ("path", "body", "generated"),
    [
        ("/v1/completions", {"prompt": [SECRET, "b"], "n": 2, "max_tokens": 3, "ignore_eos": True}, 12),
        ("/v1/chat/completions", CHAT | {"stream": True}, 3),
        ("/v1/messages", CHAT | {"stream": True}, 3),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 40, "ignore_eos": True, "background": True}, 40),
        ("/v1/embeddings", {"input": SECRET}, 0),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_request_of_each_protocol_has_one_line_under_its_id(server, path, body, generated):
    response = server.http.post(path, json=body, headers={"X-Request-Id": path})
    assert (response.status_code, response.headers["X-Request-Id"]) == (200, path)
    line = line_of(server, path)
    assert (line["route"], line["model"], line["outcome"], line["moves"]) == (path, "tiny", "completed", [])
    assert line["completion_tokens"] == generated and line["prompt_tokens"] > len(SECRET)
    assert 0 <= line["queue_s"] < line["first_token_s"] <= line["total_s"]
    assert set() < set(line["replicas"]) <= {each["id"] for each in server.serving()}
    if "background" in body:
        name = response.json()["id"]
        fetched = server.http.get(f"{path}/{name}")
        assert line_of(server, fetched.headers["X-Request-Id"])["route"] == "/v1/responses/{response_id}"
        assert name[-20:] not in server.process.log()


def test_grpc_takes_and_returns_the_id_and_joins_the_trace(server, collector):
    request = pb.GenerateRequest(text=SECRET, sampling={"max_tokens": 3, "ignore_eos": True})
    metadata = [("authorization", "Bearer sesame"), ("x-request-id", "by-grpc"), ("traceparent", traceparent(1))]
    with grpc.insecure_channel(server.grpc_target) as channel:
        call = InferenceStub(channel).GenerateStream(request, metadata=metadata)
        assert list(call)[-1].usage.completion_tokens == 3
        assert dict(call.trailing_metadata())["x-request-id"] == "by-grpc"
        with pytest.raises(grpc.RpcError) as refused:
            InferenceStub(channel).Generate(request)
    assert line_of(server, re.search(r"id is (.*)\.$", refused.value.details())[1])["status"] == 401
    line = line_of(server, "by-grpc")
    assert (line["route"], line["status"], line["completion_tokens"]) == ("gRPC GenerateStream", 200, 3)
    names = [span.name for span in collector.trace(1)]
    assert names == ["tokenize", "queue", "prefill", "decode", "engine", "llm_request"]


def test_refusals_and_hang_ups_are_logged_without_their_text(server):
    wrong_key = server.http.post("/v1/completions", json={}, headers={"Authorization": SECRET})
    invalid = server.http.post("/v1/completions", json={"prompt": "a", "n": SECRET})
    assert SECRET in invalid.text
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as dropped:
        next(dropped.iter_lines())
    found = [line_of(server, each.headers["X-Request-Id"]) for each in (wrong_key, invalid, dropped)]
    assert [(line["status"], line["outcome"]) for line in found] == [
        (401, "invalid"),
        (400, "invalid"),
        (499, "cancelled"),
    ]
    assert SECRET not in server.process.log()


def test_oversized_requests_are_refused_by_their_limits(server):
    errors = [server.http.post(path, json=body).json()["error"]["message"] for _, path, body in oversized()]
    causes = ["has more than", "limits.max_messages", "limits.max_list_items", "limits.max_logit_bias"]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


def test_a_burst_is_admitted_or_refused_request_by_request(server):
    body = {"prompt": ["a"] * 100, "max_tokens": 2, "ignore_eos": True}
    with ThreadPoolExecutor(30) as threads:
        answers = list(threads.map(lambda _: server.http.post("/v1/completions", json=body), range(30)))
    assert {each.status_code for each in answers} == {200, 429}
    for answer in answers:
        line = line_of(server, answer.headers["X-Request-Id"])
        expected = ("completed", 200) if answer.status_code == 200 else ("overloaded", 0)
        assert (line["outcome"], line["completion_tokens"]) == expected
    server.wait_until_idle()
    assert {server.cluster()["queued"] for _ in range(6)} == {0}


def test_every_ingress_counts_the_requests_of_all(server):
    logged = lines(server)
    ran = [line for line in logged if line["outcome"] == "completed" and line["replicas"]]
    expected = {
        ("requests_total", outcome): sum(line["outcome"] == outcome for line in logged)
        for outcome in ("completed", "cancelled", "invalid", "overloaded", "failed")
    }
    expected["e2e_request_latency_seconds_count",] = len(ran)
    expected["request_queue_time_seconds_count",] = sum(line["queue_s"] is not None for line in logged)
    expected["request_prompt_tokens_sum",] = sum(line["prompt_tokens"] for line in ran)
    expected["request_generation_tokens_bucket", "5.0"] = sum(line["completion_tokens"] <= 5 for line in ran)
    wait_for(lambda: all(metrics(server).items() >= expected.items() for _ in range(8)), "the ingresses to agree", 30)


def test_a_move_after_a_crash_is_in_the_line_and_the_trace(server, collector):
    """The module's last test: it kills a replica."""
    headers = {"X-Request-Id": "moved", "traceparent": traceparent(2)}
    with server.http.stream("POST", "/v1/completions", json=ENDLESS, headers=headers) as response:
        chunks = response.iter_lines()
        next(chunks)
        (victim,) = wait_for(lambda: [each for each in server.serving() if each["running"]], "its replica")
        os.kill(victim["pid"], signal.SIGKILL)
        (heir,) = wait_for(
            lambda: [each for each in server.serving() if each["running"] and each["id"] != victim["id"]], "the move"
        )
    (move,) = line_of(server, "moved")["moves"]
    assert (move["from"], move["to"], move["cause"]) == (victim["id"], heir["id"], "failure")
    spans = collector.trace(2)
    assert spans[-1].parent_span_id == (7).to_bytes(8)
    assert [bool(span.status.code) for span in spans if span.name == "engine"] == [True, False]
    assert not [span for span in collector.spans if SECRET in str(span)]
