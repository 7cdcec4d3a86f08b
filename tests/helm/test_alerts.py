"""The chart's alert rules. tests/deployments/served/test_monitoring.py checks that their metrics exist."""

import subprocess

import yaml

from support.chart import CHART, helm, needs, render

pytestmark = needs("helm")
ON = {"monitoring": {"podMonitor": {"enabled": True}, "alerts": {"enabled": True, "labels": {"release": "prom"}}}}
JOB = "default/llm"
# What each ingress reports once a minute, as a start and a step: when all is well, and then to set off an alert.
SERIES = {
    "up{%s}": ("1+0", "KvferryDown", "0+0"),
    'kvferry_replicas{%s,pool="a",state="serving"}': ("1+0", "KvferryNoReplica", "0+0"),
    "kvferry_queue_depth{%s}": ("3+0", None, None),
    'kvferry_requests_total{%s,outcome="completed"}': ("0+1000", None, None),
    'kvferry_requests_total{%s,outcome="failed"}': ("0+8", "KvferryRequestsFail", "0+15"),
    'kvferry_requests_total{%s,outcome="overloaded"}': ("0+8", "KvferryOverloaded", "0+15"),
    'kvferry_request_queue_time_seconds_bucket{%s,le="10.0"}': ("0+99", "KvferryLongQueue", "0+50"),
    'kvferry_request_queue_time_seconds_bucket{%s,le="20.0"}': ("0+100", None, None),
    'kvferry_request_queue_time_seconds_bucket{%s,le="+Inf"}': ("0+100", None, None),
    'kvferry_replicas_lost_total{%s,pool="a"}': ("0+0.05", "KvferryReplicasLost", "0+0.15"),
    "kvferry_preemptions_total{%s}": ("0+4", "KvferryCacheTooSmall", "0+10"),
}


def rules():
    (rule,) = render("gemma27b", ON).of_kind("PrometheusRule")
    return rule


def test_the_rules_watch_only_this_release():
    (group,) = rules()["spec"]["groups"]
    assert rules()["metadata"]["labels"]["release"] == "prom"
    assert {each["alert"] for each in group["rules"]} == {alert for _, alert, _ in SERIES.values() if alert}
    assert all(0 < each["expr"].count("{") == each["expr"].count(f'{{job="{JOB}"') for each in group["rules"])


def test_alerts_need_the_pod_monitor():
    done = helm("template", "llm", CHART, example="gemma27b", values={"monitoring": {"alerts": {"enabled": True}}})
    assert "Set monitoring.podMonitor.enabled too" in done.stderr


def scenario(firing):
    series = [
        {"series": name % f'job="{JOB}",pod="{pod}"', "values": f"{bad if alert and alert == firing else good}x40"}
        for name, (good, alert, bad) in SERIES.items()
        for pod in "ab"
    ]
    expected = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "35m", "exp_samples": expected}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


@needs("promtool")
def test_each_alert_fires_on_its_own_fault_and_none_on_a_healthy_server(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules()["spec"]))
    tests = [scenario(alert) for alert in {alert for _, alert, _ in SERIES.values()}]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", "tests.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
