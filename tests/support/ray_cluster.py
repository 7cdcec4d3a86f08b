"""Run as a program: a Ray cluster of two nodes on this machine. It prints its address, and lives until it is killed."""

import signal

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    for resources in ({"first": 8, "rank": 1}, {"second": 8, "rank": 1}):
        cluster.add_node(num_cpus=2, resources=resources, object_store_memory=100 << 20, include_dashboard=False)
    cluster.wait_for_nodes()
    print(f"address {cluster.address}", flush=True)
    signal.pause()
