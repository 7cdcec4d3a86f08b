import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from kvferry.deployments.monitoring.metrics import exposition
from support.servers import ROOT
from trials.client import wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def samples(text):
    families = text_string_to_metric_families(text)
    found = [each for family in families for each in family.samples]
    assert {each.labels.pop("model_name") for each in found} == {"smollm2"}
    return {(each.name, *each.labels.values()): each.value for each in found}


def test_metrics_count_what_was_served(server):
    server.wait_until_idle()
    before = samples(server.http.get("/metrics").text)
    for _ in range(2):
        server.stream(prompt=list(range(3000, 3033)), max_tokens=10, ignore_eos=True).result()
    server.wait_until_idle()
    after = samples(server.http.get("/metrics").text)
    grown = {name.removeprefix("kvferry_"): after[(name,)] - before[(name,)] for name, *labels in after if not labels}
    assert (grown["generated_tokens_total"], grown["prefill_tokens_total"], grown["cached_tokens_total"]) == (
        20,
        34,
        32,
    )
    assert (grown["time_to_first_token_seconds_count"], grown["time_between_tokens_seconds_count"]) == (2, 18)
    assert grown["time_between_tokens_seconds_sum"] > 0
    assert (
        after["kvferry_replicas", "main", "serving"] == 1 and after["kvferry_kv_device_blocks", "main", "cached"] >= 2
    )


def test_the_dashboard_shows_only_metrics_that_exist_gpus_included(server):
    gpus = [{"uuid": "GPU-1", "used_bytes": 5, "total_bytes": 9, "utilization": 0.5}]
    found = samples(exposition(server.cluster() | {"gpus": gpus}, {}).decode())
    assert (found["kvferry_gpu_memory_used_bytes", "GPU-1"], found["kvferry_gpu_utilization_ratio", "GPU-1"]) == (
        5,
        0.5,
    )
    panels = json.loads((ROOT / "helm/kvferry/files/dashboard.json").read_text())["panels"]
    shown = {
        name for panel in panels for target in panel["targets"] for name in re.findall(r"kvferry_\w+", target["expr"])
    }
    shown |= set(re.findall(r"kvferry_\w+", (ROOT / "helm/kvferry/files/alerts.yaml").read_text()))
    assert len(shown) > 15 and shown <= {name for name, *_ in found}


def test_a_log_line_tells_of_the_work(server):
    server.stream(prompt="Hello").result()
    wait_for(
        lambda: re.search(r"Running \d+, waiting \d+, swapped \d+\. KV in use: ", server.process.log()), "the line"
    )


def test_the_status_page_asks_for_the_key_and_shows_markup_as_text(server, tmp_path):
    if not (browser_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser_path) as browser:
        page, fetched, errors = browser.new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        # The server's own reply, held to the markup.
        forced = {"structured_outputs": {"choice": [MARKUP]}}
        page.route(
            "**/chat/completions",
            lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | forced)),
        )
        page.goto(f"{server.url}/status")
        page.get_by_label("API key").fill("sesame")
        expect(page.locator("main")).to_be_hidden()
        page.get_by_role("button", name="Use").click()
        expect(page.locator("#replicas")).to_contain_text(server.serving()[0]["id"])
        page.get_by_label("Try a prompt").fill(MARKUP)
        page.get_by_role("button", name="Send").click()
        for shown in ("#asked", "#reply"):
            expect(page.locator(shown)).to_have_text(MARKUP)
        assert page.locator("img, b").count() == 0 and page.locator("polyline").count() == 4
        page.screenshot(path=tmp_path / "status.png", full_page=True)
    assert not errors and all(url.startswith(server.url) for url in fetched)
