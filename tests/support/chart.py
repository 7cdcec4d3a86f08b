"""Renders the chart with Helm."""

import functools
import json
import shutil
import subprocess

import pytest
import yaml

from support.servers import ROOT

CHART = ROOT / "helm" / "kvferry"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

# Every optional part of the chart.
EVERYTHING = {
    "imageRegistry": "registry.example.com/team",
    "imagePullSecrets": [{"name": "registry"}],
    "secrets": {"hubToken": {"name": "hub"}, "apiKey": {"name": "api"}},
    "cache": {"disk_dir": "/kv", "disk_size": "1GiB"},
    "volumes": {
        "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
        "diskTier": {"emptyDir": {"sizeLimit": "2Gi"}},
        "extra": [{"name": "ca", "configMap": {"name": "ca"}}],
        "extraMounts": [{"name": "ca", "mountPath": "/ca"}],
    },
    "env": [{"name": "RAY_worker_niceness", "value": "5"}],
    "head": {"pod": {"nodeSelector": {"tier": "system"}, "annotations": {"a": "b"}, "labels": {"team": "ml"}}},
    "headRecovery": {"redisAddress": "redis:6379", "redisUsername": "ray", "redisPassword": {"name": "redis"}},
    "services": {"http": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}}},
    "ingress": {
        "http": {"host": "llm.example.com", "className": "traefik", "tlsSecret": "tls"},
        "grpc": {"host": "grpc.example.com", "annotations": {"a": "b"}},
    },
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "operator": {"namespace": "kuberay"}},
    "monitoring": {
        "podMonitor": {"enabled": True},
        "dashboard": {"enabled": True},
    },
}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"PATH lacks {', '.join(missing)}: see docs/kubernetes.md")


def helm(*arguments, example=None, values=None, env=None):
    """`values` go over the example's."""
    files = [*(["-f", CHART / "examples" / f"{example}.yaml"] if example else []), *(["-f", "-"] if values else [])]
    given = json.dumps(values, ensure_ascii=False)
    return subprocess.run(["helm", *arguments, *files], input=given, env=env, capture_output=True, text=True)


class Release:
    def __init__(self, manifest):
        self.text = manifest
        self.objects = [each for each in yaml.load_all(manifest, LOADER) if each]
        (self.service,) = self.of_kind("RayService")
        self.cluster = self.service["spec"]["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.service["spec"]["serveConfigV2"])
        self.args = self.serve_config["applications"][0]["args"]
        self.groups = {"head": self.cluster["headGroupSpec"]}
        self.groups |= {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}

    def of_kind(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def pod(self, group):
        return self.groups[group]["template"]

    def container(self, group):
        return self.pod(group)["spec"]["containers"][0]

    def env(self, group):
        return {each["name"]: each.get("value", each.get("valueFrom")) for each in self.container(group)["env"]}


def render(example=None, values=None):
    return _render(example, json.dumps(values))


@functools.cache
def _render(example, values):
    done = helm("template", "llm", CHART, example=example, values=json.loads(values))
    assert done.returncode == 0, done.stderr
    return Release(done.stdout)
