"""Helm 4 against a real API server that has KubeRay's CRDs."""

import base64
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from support.chart import CHART, EVERYTHING, EXAMPLES, needs, render
from support.kubernetes import api_server
from trials.client import wait_for

CRDS = os.environ.get("KUBERAY_CRDS")
KINDS = "rayservices,services,networkpolicies,ingresses,configmaps"
# The PodMonitor's CRD belongs to the Prometheus operator.
INSTALLABLE = EVERYTHING | {"monitoring": EVERYTHING["monitoring"] | {"podMonitor": {"enabled": False}}}

pytestmark = [
    pytest.mark.slow,
    needs("helm", "kubectl", "etcd", "kube-apiserver"),
    pytest.mark.skipif(not CRDS, reason="KUBERAY_CRDS doesn't name a folder with KubeRay's CRDs"),
]


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("apply", "--server-side", *(f"--filename={path}" for path in Path(CRDS).glob("ray.io_*.yaml")))
        wait_for(lambda: server.try_kubectl("get", "rayservices").returncode == 0, "the CRDs to be served")
        server.kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        yield server


def installed(kubernetes, name):
    items = json.loads(kubernetes.kubectl("get", KINDS, f"-l=app.kubernetes.io/instance={name}", "-o=json"))["items"]
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in items}


def run_helm(kubernetes, *arguments, **options):
    done = kubernetes.helm(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_installs_upgrades_and_uninstalls(kubernetes, name):
    notes = run_helm(kubernetes, "install", name, CHART, example=name)
    assert f"helm -n default test {name}" in notes
    before = installed(kubernetes, name)
    assert {f"RayService/{name}", f"Service/{name}-http", f"Service/{name}-grpc"} < before.keys()

    pool = before[f"RayService/{name}"]["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["groupName"]
    run_helm(
        kubernetes, "upgrade", name, CHART, example=name, values=INSTALLABLE | {"pools": {pool: {"max_replicas": 11}}}
    )
    after = installed(kubernetes, name)
    assert {f"Ingress/{name}-http", f"Ingress/{name}-grpc", *before} <= after.keys()
    spec = after[f"RayService/{name}"]["spec"]
    assert spec["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplicas"] == 11
    assert yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]["pools"][pool]["max_replicas"] == 11

    run_helm(kubernetes, "uninstall", name)
    assert installed(kubernetes, name) == {}


def test_a_misspelled_field_is_refused(kubernetes, tmp_path):
    template = shutil.copytree(CHART, tmp_path / "chart") / "templates" / "rayservice.yaml"
    template.write_text(template.read_text().replace("enableInTreeAutoscaling", "enableAutoscaling"))
    done = kubernetes.helm("install", "misspelled", tmp_path / "chart", example="smollm2")
    assert done.returncode == 1
    assert "enableAutoscaling: field not declared in schema" in done.stderr


def test_the_pods_are_valid_and_meet_the_restricted_standard(kubernetes):
    """The API server checks a pod more closely than it checks a template inside a RayService."""

    def create(*releases):
        pods = [each.pod(group) for each in releases for group in each.groups] + releases[0].of_kind("Pod")
        items = [
            pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": f"pod-{number}"}}
            for number, pod in enumerate(pods)
        ]
        given = {"apiVersion": "v1", "kind": "List", "items": items}
        return kubernetes.try_kubectl("create", "--dry-run=server", "--filename=-", given=given)

    done = create(render("gemma27b", EVERYTHING), *map(render, EXAMPLES))
    assert (done.returncode, done.stderr) == (0, "")
    assert "violates PodSecurity" in create(render("smollm2", {"podSecurityContext": {"runAsUser": 0}})).stderr


def test_no_secret_reaches_the_release(kubernetes):
    secret, values = "a-value-to-keep", {"secrets": {"hubToken": {"name": "kept"}, "apiKey": {"name": "kept"}}}
    values["headRecovery"] = {"redisAddress": "redis:6379", "redisPassword": {"name": "kept"}}
    assert "create secret generic kept" in run_helm(
        kubernetes, "install", "kept", CHART, example="smollm2", values=values
    )
    literals = (f"--from-literal={key}={secret}" for key in ("token", "key", "password"))
    kubernetes.kubectl("create", "secret", "generic", "kept", *literals)
    assert "create secret" not in run_helm(kubernetes, "upgrade", "kept", CHART, example="smollm2", values=values)
    stored = run_helm(kubernetes, "get", "all", "kept") + json.dumps(installed(kubernetes, "kept"))
    assert "secretKeyRef" in stored
    assert secret not in stored
    assert base64.b64encode(secret.encode()).decode() not in stored
