"""`kvferry bench` against a small fake OpenAI server."""

import argparse
import json
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path
from typing import Any

import pytest

from kvferry.deployments.bench import command
from kvferry.deployments.bench.in_process import InProcessTarget
from kvferry.deployments.bench.report import summarize
from kvferry.deployments.bench.workloads import GPU_WORKLOADS, WORKLOADS, Completion, Round
from support.models import tiny


class FakeServer(ThreadingHTTPServer):
    """Records requests, and misbehaves as a test tells it to."""

    request_queue_size = 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), FakeHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[dict[str, Any]] = []
        self.paths = ["/v1/completions"]
        self.api_key: str | None = None
        self.last_event: dict[str, Any] | None = None  # replaces the true usage

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # after one failure the client drops its other streams
            super().handle_error(request, client_address)


class FakeHandler(BaseHTTPRequestHandler):
    server: FakeServer

    def do_GET(self) -> None:
        self.answer(["/v1/models"], json.dumps({"data": [{"id": "first"}, {"id": "second"}]}))

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        # Fewer events than tokens, as from a server that gathers them.
        token = {"choices": [{"text": "a few tokens"}], "usage": None}
        usage = {"choices": [], "usage": {"completion_tokens": request.get("max_tokens")}}
        events = [json.dumps(token), json.dumps(self.server.last_event or usage), "[DONE]"]
        self.answer(self.server.paths, "".join(f"data: {event}\n\n" for event in events))

    def answer(self, paths: list[str], body: str) -> None:
        if self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}":
            self.send_error(401)
        elif self.path not in paths:
            self.send_error(404)
        else:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture
def server() -> Iterator[FakeServer]:
    with FakeServer() as fake:
        thread = threading.Thread(target=fake.serve_forever, args=(0.01,))
        thread.start()
        yield fake
        fake.shutdown()
        thread.join()


def bench(*arguments: str, **engine_settings: Any) -> int:
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(arguments), engine_settings)


def test_all_workloads_run_three_rounds_on_the_first_model(
    server: FakeServer, capsys: pytest.CaptureFixture[str]
) -> None:
    assert bench("--url", server.url, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["workloads"]) == ["single", "batch8", "batch32", "long", "prefix"]
    assert all(len(figures["rounds"]) == 3 for figures in report["workloads"].values())
    sent = {(request["model"], request["temperature"], request["ignore_eos"]) for request in server.requests}
    assert sent == {("first", 0, True)}


def test_table_has_a_row_for_each_chosen_workload(server: FakeServer, capsys: pytest.CaptureFixture[str]) -> None:
    assert bench("second", "--url", f"{server.url}/v1/", "--workloads", "long,single") == 0
    rows = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert rows[2:] == ["long", "single"]
    assert server.requests[-1]["model"] == "second"


def test_prompts_are_fresh_in_every_round_and_run(server: FakeServer) -> None:
    for _ in range(2):
        assert bench("--url", server.url, "--workloads", "batch8", "--vocab-size", "500") == 0
    assert len({tuple(request["prompt"][:16]) for request in server.requests}) == len(server.requests)
    assert max(max(request["prompt"]) for request in server.requests) < 500


def test_shared_prefix_is_sent_once_before_its_requests(server: FakeServer) -> None:
    assert bench("--url", server.url, "--workloads", "prefix", "--rounds", "1") == 0
    prefix, *prompts = (request["prompt"] for request in server.requests if len(request["prompt"]) >= 1024)
    assert len(prefix) == 1024
    assert [prompt[:-32] for prompt in prompts] == [prefix] * 16


def test_gpu_workloads_send_their_sampling_and_their_own_lengths(server: FakeServer) -> None:
    assert bench("--url", server.url, "--workloads", "penalty", "mixed", "--rounds", "1") == 0
    penalty, mixed = server.requests[-384:-256], server.requests[-256:]
    assert {(each["temperature"], each["top_k"], each["repetition_penalty"]) for each in penalty} == {(0.7, 20, 1.05)}
    lengths = sorted((len(each["prompt"]), each["max_tokens"]) for each in mixed)
    assert lengths == sorted(GPU_WORKLOADS["mixed"].lengths()) and len(set(lengths)) > 200


@pytest.mark.slow
def test_an_engine_in_this_process_takes_lengths_and_sampling() -> None:
    settings = {"attention_backend": "reference", "kv_cache_size": "1MiB", "skip_tokenizer_init": True, "threads": 1}
    target = InProcessTarget(str(tiny("llama")), settings)
    completions = target.generate([[5, 6], [7]], [3, 2], **GPU_WORKLOADS["penalty"].sampling)
    assert [each.output_tokens for each in completions] == [3, 2]


def test_the_agent_workload_needs_a_server_that_counts_cached_tokens(
    server: FakeServer, capsys: pytest.CaptureFixture[str]
) -> None:
    assert bench("--workloads", "agent") == 1
    assert "Add --url" in capsys.readouterr().err
    server.paths = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
    assert bench("--url", server.url, "--workloads", "agent") == 1
    assert "doesn't count its cached tokens" in capsys.readouterr().err


def test_figures_are_medians_of_rounds_and_of_requests() -> None:
    rounds = [Round(WORKLOADS["long"], wall_s, [Completion(16, wall_s - 0.3, wall_s)]) for wall_s in (8.0, 1.0, 2.0)]
    figures = summarize(rounds)["long"]
    assert figures["tokens_per_second"] == 8
    assert figures["first_token_ms"] == {"median": 1700, "p99": 7700, "max": 7700}
    assert figures["between_tokens_ms"]["median"] == 20 and figures["pause_ms"] is None


def test_pauses_are_counted_one_by_one_and_their_99th_percentile_is_not_the_longest() -> None:
    times = list(accumulate([1.0, *[0.01] * 197, 0.2, 0.3, 5.0]))
    figures = summarize([Round(WORKLOADS["long"], 9.0, [Completion.delivered(201, times)])])["long"]
    assert figures["pause_ms"] == {"median": 10, "p99": 200, "max": 5000}
    assert figures["first_token_ms"]["median"] == 1000


def test_steady_requests_are_sent_at_the_rate_and_need_a_server(
    server: FakeServer, capsys: pytest.CaptureFixture[str]
) -> None:
    assert bench("--url", server.url, "--workloads", "steady", "--request-rate", "40", "--rounds", "1", "--json") == 0
    # Its last request is due after 15/40 s, and a slow machine can only lower the rate.
    assert json.loads(capsys.readouterr().out)["workloads"]["steady"]["tokens_per_second"] < 16 * 64 / (15 / 40)
    assert bench("--workloads", "steady") == 1
    assert "The steady workload is for a server. Add --url" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("last_event", "message"),
    [
        ({"choices": [], "usage": {"completion_tokens": 3}}, "yielded 3 tokens instead of 8"),
        ({"choices": []}, "include_usage"),
        ({"error": {"message": "out of memory"}}, "out of memory"),
    ],
)
def test_stream_without_the_asked_tokens_gives_no_figure(
    server: FakeServer, capsys: pytest.CaptureFixture[str], last_event: dict[str, Any], message: str
) -> None:
    server.last_event = last_event
    assert bench("--url", server.url) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_api_key_is_asked_for_and_sent(server: FakeServer, capsys: pytest.CaptureFixture[str]) -> None:
    server.api_key = "secret"
    assert bench("--url", server.url) == 1
    assert "--api-key" in capsys.readouterr().err
    assert bench("--url", server.url, "--api-key", "secret", "--workloads", "single") == 0


def test_unreachable_server_is_named_with_a_remedy(capsys: pytest.CaptureFixture[str]) -> None:
    with socket.socket() as reserved:  # bound but not listening
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert bench("--url", url) == 1
    error = capsys.readouterr().err
    assert url in error
    assert "kvferry serve" in error


def test_unknown_workload_lists_the_known_ones(capsys: pytest.CaptureFixture[str]) -> None:
    assert bench("--workloads", "batch9") == 1
    assert "batch8" in capsys.readouterr().err


def test_engine_flags_are_refused_for_a_server(server: FakeServer, capsys: pytest.CaptureFixture[str]) -> None:
    assert bench("--url", server.url, max_model_len=128) == 1
    assert "--max-model-len" in capsys.readouterr().err


def test_measuring_loop_needs_only_the_standard_library(tmp_path: Path) -> None:
    link = tmp_path / "kvferry" / "deployments" / "bench"
    link.parent.mkdir(parents=True)
    link.symlink_to(Path(command.__file__).parent)
    subprocess.run([sys.executable, "-S", "-c", "import kvferry.deployments.bench.report"], cwd=tmp_path, check=True)
