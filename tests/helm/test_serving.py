"""The CPU example on a local Ray cluster. The test plays the operator, the autoscaler and the kubelet."""

import subprocess
import sys

import httpx
import pytest

from support.chart import needs, render
from support.models import SMOLLM, downloaded
from support.pods import HOST, LocalCluster, environment
from trials.client import Client, wait_for

pytestmark = [pytest.mark.slow, needs("helm")]

KEY = "the-api-key"
# A queue that forms at once, and a pod that empties soon.
HASTE = {
    "engine": {"max_num_seqs": 1, "threads": 1},
    "pools": {"cpu": {"upscale_delay_s": 0, "max_replicas": 2}},
    "cache": {"linger_s": 5},
    "drainSeconds": 155,
    "env": [
        {"name": "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S", "value": "1"},
        {"name": "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "value": "20"},  # beside other tests, it is slow to start
    ],
}
LONG = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "seed": 0}


class Service(Client):
    def __init__(self, cluster):
        self.ray = cluster
        self.head = cluster.start("head")
        self.head.wait_for(lambda: self.head.passes("readinessProbe"), "the head to be ready")
        cluster.deploy(self.head)  # KubeRay doesn't wait for the workers
        self.frontend = cluster.start("frontend")
        super().__init__(f"http://{HOST}:{self.frontend.port('serve')}", KEY)
        wait_for(lambda: cluster.replicas("Ingress"), "the ingress to start")
        self.started_without_an_engine = self.frontend.passes("startupProbe")
        self.engine = cluster.start("cpu")
        wait_for(lambda: cluster.application()["status"] == "RUNNING", "the application to run")
        wait_for(lambda: self.frontend.passes("startupProbe"), "the front end to pass its start-up probe")


@pytest.fixture(scope="module")
def service():
    downloaded(SMOLLM)
    release = render(
        "smollm2", HASTE | {"secrets": {"apiKey": {"name": "api"}}, "monitoring": {"podMonitor": {"enabled": True}}}
    )
    with LocalCluster(release, {"api": KEY}) as cluster:
        yield Service(cluster)


def run_helm_test(service, key):
    (hook,) = service.ray.release.of_kind("Pod")
    (container,) = hook["spec"]["containers"]
    services = {
        f"{each['metadata']['name']}:{port['port']}": f"{HOST}:{service.frontend.port(port['targetPort'])}"
        for each in service.ray.release.of_kind("Service")
        for port in each["spec"]["ports"]
    }
    command = [sys.executable, *container["command"][1:], *(services[name] for name in container["args"])]
    return subprocess.run(command, env=environment(container, {"api": key}), capture_output=True, text=True)


def test_the_example_serves_the_request_of_helm_test(service):
    done = run_helm_test(service, KEY)
    assert done.returncode == 0, done.stderr
    assert "HTTP: smollm2 says ' Paris" in done.stdout
    assert "gRPC: smollm2 says ' Paris" in done.stdout


def test_helm_test_fails_with_the_wrong_key(service):
    done = run_helm_test(service, "wrong")
    assert done.returncode == 1
    assert "answered 401" in done.stderr


def test_the_probes_pass_but_the_front_end_waits_for_an_engine(service):
    assert not service.started_without_an_engine
    for pod in (service.head, service.frontend, service.engine):
        for probe in ("livenessProbe", "readinessProbe"):
            wait_for(lambda: pod.passes(probe), probe, 30)  # noqa: B023


def test_the_pod_monitors_endpoint_has_metrics(service):
    (endpoint,) = service.ray.release.of_kind("PodMonitor")[0]["spec"]["podMetricsEndpoints"]
    assert (
        "kvferry_replicas"
        in service.http.get(f"http://{HOST}:{service.frontend.port(endpoint['port'])}{endpoint['path']}").text
    )


def test_the_dashboard_asks_for_the_token(service):
    assert (
        httpx.get(service.ray.dashboard.base_url.join("/api/serve/applications/"), trust_env=False).status_code == 401
    )


def test_each_deployment_runs_in_its_own_pod(service):
    assert service.head.runs(service.cluster()["cache_manager"]["pid"])
    homes = dict.fromkeys(("Ingress", "Tokenizer", "Detokenizer"), service.frontend) | {"Engine-cpu": service.engine}
    for deployment, pod in homes.items():
        (replica,) = service.ray.replicas(deployment)
        assert pod.runs(replica["pid"]), deployment


@pytest.mark.extended
def test_a_queue_adds_a_replica_in_a_new_pod_and_a_deleted_pod_hands_over_its_stream(service):
    assert not service.ray.replicas("Engine-cpu", "STARTING")
    with service.http.stream("POST", "/v1/completions", json=LONG | {"prompt": ["One", "Two"] * 4, "stream": True}):
        (waiting,) = wait_for(lambda: service.ray.replicas("Engine-cpu", "STARTING"), "Serve to add a replica")
    assert "node_id" not in waiting
    pods = [service.engine, service.ray.start("cpu")]
    wait_for(lambda: len(service.serving()) == 2, "a second replica")
    assert all(any(pod.runs(replica["pid"]) for replica in service.serving()) for pod in pods)

    service.wait_until_idle()
    before, stream = service.counters(), service.stream(**LONG)
    (busy,) = wait_for(lambda: [each for each in service.serving() if each["running"]], "the stream to start")
    (deleted,) = (pod for pod in pods if pod.runs(busy["pid"]))
    deleted.popen.terminate()
    wait_for(lambda: service.counters()["migrations"] > before["migrations"], "the stream to move")
    # Before the deadline, so nothing is left on it that would keep the autoscaler from removing such a pod either.
    deleted.popen.wait(HASTE["drainSeconds"] - 10)
    received = len(stream.pieces)
    wait_for(lambda: len(stream.pieces) > received or not stream.is_open, "the stream to go on")
    assert stream.error is None
    assert service.counters()["resumes"] == before["resumes"]


@pytest.mark.extended
def test_when_all_pods_are_deleted_as_in_an_upgrade_the_server_turns_unready_and_its_streams_end_well(service):
    body = LONG | {"max_tokens": 200}
    stream = service.stream(**body)
    wait_for(lambda: stream.pieces, "the first token")
    for pod in service.ray.pods:
        pod.popen.terminate()
    wait_for(lambda: "shutting down" in service.http.get("/health").text, "/health to say so", 30)
    late = service.stream(**body)  # the Service has yet to drop the pod
    wait_for(lambda: not service.frontend.passes("readinessProbe"), "the pod to turn unready", 30)
    assert stream.result() == late.result()
