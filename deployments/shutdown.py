"""Stops an ingress in good order: it turns unready, lets its requests end, and ends those that outlast the grace."""

import asyncio
import logging

import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from kvferry.cluster.manager_actor import HEAD_NODE
from kvferry.cluster.monitor import ClusterMonitor
from kvferry.deployments.dispatch.dispatcher import Dispatcher
from kvferry.deployments.refusals import Unavailable

WATCH_SECONDS = 2.0

logger = logging.getLogger(__name__)


class Shutdown:
    def __init__(self, dispatcher: Dispatcher, monitor: ClusterMonitor, grace_seconds: float) -> None:
        self._dispatcher, self._monitor, self._grace_seconds = dispatcher, monitor, grace_seconds

    def begin(self, seconds: float, refuse: bool) -> None:
        """Turn unready, and end what still runs after `seconds`. With `refuse`, take no new request meanwhile."""
        if refuse:
            self._close()
        if not self._monitor.stopping:
            self._monitor.stopping = True
            asyncio.get_running_loop().call_later(seconds, self._end_requests)

    async def watch(self) -> None:
        """Begin when the whole cluster is being deleted, as the old one is in an upgrade on Kubernetes.

        Requests are still taken, because the Service sends a few more before it has dropped this pod.
        """
        while not await asyncio.to_thread(_is_cluster_draining):  # noqa: ASYNC110 - Ray sends no event
            await asyncio.sleep(WATCH_SECONDS)
        logger.info("The cluster is stopping. Open requests have %g s to end.", self._grace_seconds)
        self.begin(self._grace_seconds, refuse=False)

    def _close(self) -> None:
        self._dispatcher.closed = Unavailable("The server is stopping. Try again shortly.", 503, "server_stopping")

    def _end_requests(self) -> None:
        self._close()
        if count := self._dispatcher.open_calls:
            logger.warning("Ending %d request(s) that have outlasted shutdown_grace_s.", count)
        message = f"The server is stopping, and the request outlasted its {self._grace_seconds:g} s. Send it again."
        self._dispatcher.end_all(Unavailable(message, 503, "server_stopping"))


def _is_cluster_draining() -> bool:
    """This node and the head. If only this one is, Serve replaces the ingress while it goes on serving."""
    try:
        draining = internal_kv_get_gcs_client().get_draining_nodes(timeout=WATCH_SECONDS)  # as Serve asks
        if ray.get_runtime_context().get_node_id() not in draining:
            return False
        return any(node["NodeID"] in draining for node in ray.nodes() if HEAD_NODE.keys() <= node["Resources"].keys())
    except RayError:  # the head is down
        return False
