import pytest

from support.chart import CHART, EVERYTHING, needs, render

pytestmark = needs("helm")

OPERATOR = {"app.kubernetes.io/component": "kuberay-operator"}
PORTS = {6379, 8000, 8265, 8404, 9000, 10001, 30000, 52365}


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def selected(release, selector):
    return [group for group in release.groups if selects(selector, release.pod(group)["metadata"]["labels"])]


def open_ports(release, group, labels, namespace="default"):
    """Those that a pod with these labels can reach."""

    def admits(peer):
        spaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "default"}})
        here = selects(spaces, {"kubernetes.io/metadata.name": namespace})
        return "ipBlock" not in peer and here and selects(peer.get("podSelector", {}), labels)

    specs = [each["spec"] for each in release.of_kind("NetworkPolicy")]
    if not (specs := [spec for spec in specs if group in selected(release, spec["podSelector"])]):
        return PORTS
    rules = [rule for spec in specs for rule in spec["ingress"] if "from" not in rule or any(map(admits, rule["from"]))]
    return {port for rule in rules for port in [each["port"] for each in rule.get("ports", ())] or PORTS}


@pytest.mark.parametrize(
    ("group", "public", "operators"), [("head", [], [8265]), ("gpu", [], []), ("frontend", [8000, 9000], [])]
)
def test_only_the_api_is_open_to_strangers(group, public, operators):
    release = render("gemma27b")
    own = release.pod("gpu")["metadata"]["labels"]
    assert open_ports(release, group, own) == PORTS
    assert open_ports(release, group, own | {"app.kubernetes.io/instance": "another"}) == {*public}
    assert open_ports(release, group, own, "elsewhere") == {*public}
    assert open_ports(release, group, OPERATOR, "elsewhere") == {*public, *operators}


def test_clients_and_the_operator_can_be_narrowed():
    release = render("gemma27b", EVERYTHING)
    assert open_ports(release, "frontend", {}) == open_ports(release, "head", OPERATOR, "elsewhere") == set()
    assert open_ports(release, "head", OPERATOR, "kuberay") == {8265}
    assert open_ports(release, "frontend", release.of_kind("Pod")[0]["metadata"]["labels"]) >= {8000, 9000}


def test_each_ingress_leads_through_its_service_to_serves_port():
    release = render("gemma27b", EVERYTHING)
    services = {each["metadata"]["name"]: each["spec"] for each in release.of_kind("Service")}
    ports = {each["name"]: each["containerPort"] for each in release.container("frontend")["ports"]}
    reached = {}
    for (rule,) in (each["spec"]["rules"] for each in release.of_kind("Ingress")):
        backend = rule["http"]["paths"][0]["backend"]["service"]
        service = services[backend["name"]]
        assert selected(release, {"matchLabels": service["selector"]}) == ["frontend"]
        reached[rule["host"]] = [
            ports[p["targetPort"]] for p in service["ports"] if p["name"] == backend["port"]["name"]
        ]
    assert reached == {
        "llm.example.com": [release.serve_config["http_options"]["port"]],
        "grpc.example.com": [release.serve_config["grpc_options"]["port"]],
    }


def test_prometheus_scrapes_the_front_end_with_the_key():
    release = render("gemma27b", EVERYTHING)
    (monitor,) = release.of_kind("PodMonitor")
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert selected(release, monitor["spec"]["selector"]) == ["frontend"]
    assert (endpoint["port"], endpoint["path"]) == ("serve", "/metrics")
    assert endpoint["authorization"]["credentials"] == release.env("frontend")["KVFERRY_API_KEY"]["secretKeyRef"]


def test_the_dashboard_reaches_grafana_unchanged():
    (config_map,) = render("gemma27b", EVERYTHING).of_kind("ConfigMap")
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert config_map["data"] == {"kvferry.json": (CHART / "files" / "dashboard.json").read_text()}


def test_the_optional_parts_are_off_by_default():
    assert {each["kind"] for each in render("gemma27b").objects} == {"RayService", "Service", "NetworkPolicy", "Pod"}
