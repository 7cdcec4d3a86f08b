"""The cluster's state for Prometheus."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry.cluster.timings import Kind, histogram
from kvferry.deployments.telemetry.record import Outcome
from kvferry.deployments.telemetry.totals import HISTOGRAMS
from kvferry.engine.counters import Counters

COUNTERS = {name: kind.__metadata__[0] for name, kind in Counters.__annotations__.items()}
TIMINGS: dict[Kind, tuple[str, str]] = {
    "first_token": ("time_to_first_token_seconds", "From a tokenized request to its first token."),
    "between_tokens": ("time_between_tokens_seconds", "Between a request's tokens, moves and crashes included."),
}


def exposition(cluster: Mapping[str, Any], totals: Mapping[str, float]) -> bytes:
    """`totals` has the replicas' timings, and the totals of the ingresses' requests."""

    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            for metric in (*_counters(cluster, totals), *_histograms(totals), *_levels(cluster)):
                for sample in metric.samples:
                    sample.labels["model_name"] = cluster["model"]
                yield metric

    return generate_latest(Snapshot())


def _counters(cluster: Mapping[str, Any], totals: Mapping[str, float]) -> Iterator[Metric]:
    for name, count in cluster["counters"].items():
        yield CounterMetricFamily(f"kvferry_{name}", COUNTERS[name], count)
    outcomes = {outcome: totals.get(f"outcome {outcome}", 0) for outcome in get_args(Outcome)}
    reasons = {reason: totals.get(f"finished {reason}", 0) for reason in ("stop", "length")}
    lost = {pool: cluster.get("replicas_lost", {}).get(pool, 0) for pool in cluster["pools"]}
    for name, meaning, label, counts in (
        ("requests", "Requests that have ended.", "outcome", outcomes),
        ("request_success", "The choices of completed requests.", "finished_reason", reasons),
        ("replicas_lost", "Engine replicas that died or hung.", "pool", lost),
    ):
        counter = CounterMetricFamily(f"kvferry_{name}", meaning, labels=[label])
        for value, count in counts.items():
            counter.add_metric([value], count)
        yield counter


def _histograms(totals: Mapping[str, float]) -> Iterator[Metric]:
    histograms = [(name, meaning, histogram(totals, kind)) for kind, (name, meaning) in TIMINGS.items()]
    histograms += [(each.name, each.meaning, each.read(totals)) for each in HISTOGRAMS]
    for name, meaning, (buckets, total) in histograms:
        labelled = [(str(bound).replace("inf", "+Inf"), count) for bound, count in buckets]
        yield HistogramMetricFamily(f"kvferry_{name}", meaning, labelled, total)


def _levels(cluster: Mapping[str, Any]) -> Iterator[Metric]:
    pools = {pool: [each for each in cluster["replicas"] if each["pool"] == pool] for pool in cluster["pools"]}

    def by_pool(key: str) -> dict[tuple[str, ...], float]:
        return {(pool,): sum(each[key] for each in replicas) for pool, replicas in pools.items()}

    def by_gpu(key: str) -> dict[tuple[str, ...], float]:
        return {(gpu["uuid"],): gpu[key] for gpu in cluster["gpus"]}

    def by_use(key: str) -> dict[tuple[str, ...], float]:
        return {
            (pool, state): sum(each[key][state] for each in replicas if each[key])
            for pool, replicas in pools.items()
            for state in ("free", "cached", "held")
        }

    counters = cluster["counters"]
    replicas = {
        (pool, state): sum(each["state"] == state for each in replicas)
        for pool, replicas in pools.items()
        for state in ("serving", "draining", "unresponsive", "failed")
    }
    tiers = {(tier,): sum(node[f"{tier}_bytes"] for node in cluster["tiers"]) for tier in ("host", "disk")}
    hit_rate = counters["cached_tokens"] / max(1, counters["cached_tokens"] + counters["prefill_tokens"])
    gauges: list[tuple[str, str, list[str], Mapping[Any, float]]] = [
        ("replicas", "Engine replicas.", ["pool", "state"], replicas),
        ("queue_depth", "Prompts at this ingress that have had no token yet.", [], {(): cluster["queued"]}),
        ("running_sequences", "Sequences that hold device blocks.", ["pool"], by_pool("running")),
        ("waiting_sequences", "Sequences in the engines' queues, swapped ones included.", ["pool"], by_pool("waiting")),
        ("swapped_sequences", "Sequences in swap space.", ["pool"], by_pool("swapped")),
        ("kv_device_blocks", "KV blocks on the devices.", ["pool", "state"], by_use("blocks")),
        ("state_slots", "Slots of recurrent state on the devices.", ["pool", "state"], by_use("state_slots")),
        ("kv_swap_blocks", "KV blocks in swap space.", ["pool"], by_pool("swap_blocks")),
        ("kv_tier_bytes", "KV in the shared tiers.", ["tier"], tiers),
        ("prefix_hit_ratio", "The share of prompt tokens that came from a cache, since the start.", [], {(): hit_rate}),
        ("gpu_memory_used_bytes", "From NVML.", ["gpu"], by_gpu("used_bytes")),
        ("gpu_memory_total_bytes", "From NVML.", ["gpu"], by_gpu("total_bytes")),
        ("gpu_utilization_ratio", "The share of time that kernels ran, from NVML.", ["gpu"], by_gpu("utilization")),
    ]
    for name, meaning, labels, values in gauges:
        gauge = GaugeMetricFamily(f"kvferry_{name}", meaning, labels=labels)
        for key, value in values.items():
            gauge.add_metric(key, value)
        yield gauge
