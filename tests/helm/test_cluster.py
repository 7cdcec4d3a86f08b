"""The RayService, read by the code that will read it: Serve's, the autoscaler's and ours."""

import copy
import json
from collections import Counter

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from kvferry.cluster.config import AppSettings
from kvferry.cluster.inventory import frontend_options, placement_options
from kvferry.deployments.app import SAVE_SECONDS
from kvferry.deployments.local_ray import FAST_SERVE
from kvferry.deployments.serve_file import ServeFile
from kvferry.kernels.platforms import PLATFORMS
from support.chart import CHART, EVERYTHING, EXAMPLES, needs, render

pytestmark = needs("helm")

# Pools that differ only in name, a replica over four pods, and ranks that reserve more.
ALIKE = {
    "model": "m",
    "engine": {"device": "cuda", "tensor_parallel_size": 8},
    "pools": {
        "a": {"image": "i", "min_replicas": 2, "max_replicas": 3, "pod": {"ranks": 2}},
        "b": {"image": "i", "min_replicas": 2},
        "c": {"image": "i", "min_replicas": 0, "device": "cpu", "num_cpus": 2, "resources": {"licence": 0.5}},
    },
}
RELEASES = {name: (name, None) for name in EXAMPLES} | {"alike": (None, ALIKE), "everything": ("gemma27b", EVERYTHING)}


@pytest.fixture(params=RELEASES)
def release(request):
    return render(*RELEASES[request.param])


def node_types(release):
    cluster = {"metadata": {"name": "llm", "namespace": "default"}, "spec": release.cluster}
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]


def demand(options):
    """Of one replica."""
    actor = options["ray_actor_options"]
    alone = {"CPU": actor["num_cpus"], "GPU": actor.get("num_gpus", 0), **actor.get("resources", {})}
    return sum(map(Counter, options.get("placement_group_bundles", [alone])), Counter())


def room(node, wanted, pods=1):
    """For how many replicas."""
    return min(pods * node["resources"].get(name, 0) // amount for name, amount in wanted.items())


def test_the_serve_config_passes_rays_schema_and_ours(release, tmp_path):
    assert ServeDeploySchema.model_validate(release.serve_config).model_fields_set == release.serve_config.keys()
    (tmp_path / "serve.yaml").write_text(release.service["spec"]["serveConfigV2"])
    settings = AppSettings.parse(ServeFile.of(str(tmp_path / "serve.yaml")).args)
    assert settings.pools.keys() == release.groups.keys() - {"head", "frontend"}


def test_a_pools_pods_hold_its_replicas_and_no_others(release):
    nodes = node_types(release)
    for name, pool in AppSettings.parse(release.args).pools.items():
        wanted = demand(placement_options(pool, PLATFORMS[pool.engine.device]))
        assert [group for group, node in nodes.items() if room(node, wanted, 1000)] == [name]
        own = nodes[name]
        assert room(own, wanted, own["min_workers"]) == pool.min_replicas
        assert room(own, wanted, own["max_workers"]) == pool.max_replicas
        assert room(own, wanted, own["max_workers"] - 1) == pool.max_replicas - 1


def test_the_front_end_has_pods_of_its_own(release):
    settings, nodes = AppSettings.parse(release.args), node_types(release)
    wanted = demand(frontend_options(settings.frontend_resources))
    assert {group: count for group, node in nodes.items() if (count := room(node, wanted))} == {"frontend": 3}
    assert nodes["frontend"]["min_workers"] == nodes["frontend"]["max_workers"] == settings.frontend_replicas


def test_a_pod_asks_for_a_device_for_each_rank():
    def devices(release, group):
        return {name: n for name, n in release.container(group)["resources"].get("limits", {}).items() if "/" in name}

    mixed = render("mixed")
    assert {group: devices(mixed, group) for group in mixed.groups} == {
        "head": {},
        "frontend": {},
        "cpu": {},
        "gpu": {"nvidia.com/gpu": 1},
        "neuron": {"aws.amazon.com/neuron": 1},
    }
    assert [devices(render(None, ALIKE), group) for group in "ab"] == [{"nvidia.com/gpu": 2}, {"nvidia.com/gpu": 8}]
    cores = render("gemma27b", {"pools": {"gpu": {"device": "neuron"}}})
    assert devices(cores, "gpu") == {"aws.amazon.com/neuroncore": 2}


def test_a_pool_has_its_own_image_and_nodes():
    mixed = render("mixed")
    spec = mixed.pod("neuron")["spec"]
    assert [mixed.container(group)["image"].split("-")[-1] for group in mixed.groups] == [
        *("cpu", "cpu", "cuda", "neuron", "cpu")
    ]
    assert spec["nodeSelector"] == {"node.kubernetes.io/instance-type": "inf2.8xlarge"}
    assert [each["key"] for each in spec["tolerations"]] == ["aws.amazon.com/neuron"]
    assert not {"nodeSelector", "tolerations"} & mixed.pod("head")["spec"].keys()
    assert render("gemma27b", EVERYTHING).container("gpu")["image"] == "registry.example.com/team/kvferry:0.1.0-cuda"


@pytest.mark.parametrize("values", [None, {"shutdown_grace_s": 600.5}, {"shutdown_grace_s": 0}])
def test_a_pod_outlasts_its_drain(values):
    release = render("gemma27b", values)
    needed = AppSettings.parse(release.args).shutdown_grace_s + SAVE_SECONDS
    for group in release.groups:
        drain = int(release.env(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert needed <= drain < release.pod(group)["spec"]["terminationGracePeriodSeconds"]


def test_the_pods_have_the_launchers_switches_for_serve():
    # On Kubernetes an ingress keeps Serve's draining period, in which the Service drops its pod.
    switches = {name: value for name, value in FAST_SERVE.items() if "MIN_DRAINING" not in name}
    assert render("gemma27b").env("head").items() >= switches.items()


def test_secrets_are_references():
    release = render("gemma27b", EVERYTHING)
    for group in release.groups:
        assert release.env(group)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert {group: key for group in release.groups if (key := release.env(group).get("KVFERRY_API_KEY"))} == {
        "frontend": {"secretKeyRef": {"name": "api", "key": "key"}}
    }
    assert release.cluster["gcsFaultToleranceOptions"] == {
        "redisAddress": "redis:6379",
        "redisUsername": {"value": "ray"},
        "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}},
    }
    assert "secret" not in json.dumps(release.serve_config)


def test_the_disk_tier_is_mounted_beside_the_engines():
    release = render("gemma27b", EVERYTHING)

    def mounts(group):
        volumes = {each["name"]: each for each in release.pod(group)["spec"]["volumes"]}
        return {each["mountPath"]: volumes[each["name"]] for each in release.container(group)["volumeMounts"]}

    assert mounts("gpu")["/kv"]["emptyDir"] == {"sizeLimit": "2Gi"}
    assert mounts("gpu")[release.env("gpu")["XDG_CACHE_HOME"]]["persistentVolumeClaim"] == {"claimName": "models"}
    assert mounts("head").keys() == {"/cache", "/dev/shm", "/ca"}


def test_an_upgrade_that_kuberay_would_ignore_or_interrupt_changes_the_heads_template():
    def head(in_place, **pool):
        return render("gemma27b", {"upgrade": {"inPlace": in_place}, "pools": {"gpu": pool}}).pod("head")

    assert head(False) != head(False, max_num_seqs=8)
    assert head(True) == head(True, max_num_seqs=8) != head(True, max_replicas=16)


POD_SETTINGS = {
    "resources": {"requests": {"cpu": 3}},
    "env": [{"name": "A", "value": "b"}],
    "labels": {"a": "b"},
    "annotations": {"a": "b"},
    "nodeSelector": {"a": "b"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
    "priorityClassName": "a",
    "runtimeClassName": "a",
    "schedulerName": "a",
    "serviceAccountName": "a",
}


def hashed_by_kuberay(release):
    """The part of the cluster's spec whose change starts a new cluster."""
    cluster = copy.deepcopy(release.cluster)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        for key in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(key, None)
        for key in ("tolerations", "schedulingGates"):
            group["template"]["spec"].pop(key, None)
    return json.dumps(cluster, sort_keys=True)


def test_every_pod_setting_is_in_the_upgrade_test():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"]["head"]["properties"]["pod"]["properties"].keys() == POD_SETTINGS.keys()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("key", POD_SETTINGS)
def test_a_change_of_any_pod_setting_in_any_group_starts_a_new_cluster(key, in_place):
    own = {"pod": {key: POD_SETTINGS[key]}}
    changes = [{}, {"head": own}, {"frontend": own}, {"pools": {"gpu": own}}, {"pools": {"cpu": own}}]
    hashes = {hashed_by_kuberay(render("mixed", {"upgrade": {"inPlace": in_place}} | each)) for each in changes}
    assert len(hashes) == len(changes)
