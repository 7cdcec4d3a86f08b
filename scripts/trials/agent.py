"""The agent workload on two replicas."""

from kvferry.deployments.bench import agent
from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.served import ServedTarget
from trials.client import wait_for
from trials.servers import served


def compare() -> None:
    """One round, in which the protocols take 30 turns in all."""
    engine, pools = {"threads": 1, "kv_cache_size": "2GiB"}, {"main": {"min_replicas": 2}}
    with served(model=DEFAULT_MODEL, engine=engine, pools=pools) as server:
        wait_for(lambda: len(server.serving()) == 2, "both replicas")
        print(agent.format_figures(agent.measure(ServedTarget(server.url, None, None), rounds=1)), flush=True)
