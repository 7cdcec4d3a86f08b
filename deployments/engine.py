"""The Engine deployment: Serve's face of one `Replica`."""

import logging
import sys
from collections.abc import AsyncIterator

from ray import serve

from kvferry.cluster.messages import Notice, ReplicaStatus, Submission
from kvferry.cluster.replica.replica import Replica, ReplicaSpec
from kvferry.deployments.logs import log_to_stderr
from kvferry.engine.errors import ConfigError

SWITCH_SECONDS = 0.001  # the longest that a step waits for the event loop to let go of the interpreter

logger = logging.getLogger(__name__)


class EngineDeployment:
    """Calls with a `replica` keyword are routed to it. Another replica gets one only if that has left."""

    replica_class = Replica

    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        log_to_stderr()
        sys.setswitchinterval(SWITCH_SECONDS)
        replica = self.replica_class(serve.get_replica_context().replica_id.unique_id, spec)
        try:
            await replica.start()
        except ConfigError as error:
            logger.error("Pool '%s' can't start: %s", spec.pool, error)  # Serve puts it only in its status
            raise
        self._replica = replica

    async def status(self) -> ReplicaStatus:
        return self._replica.status()

    async def submit(self, submissions: list[Submission], *, replica: str) -> bool:
        if accepted := replica == self._replica.name and not (self._replica.failure or self._replica.retiring):
            for submission in submissions:
                self._replica.requests.submit(submission)
        return accepted

    async def stream(self, channel: str, *, replica: str) -> AsyncIterator[list[Notice] | None]:
        """Yields None, and ends, if this is another replica."""
        if replica != self._replica.name:
            yield None
            return
        async for notices in self._replica.requests.stream(channel):
            yield notices

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # Serve starts asking before the constructor has finished.
        if not hasattr(self, "_replica"):
            return {}
        scheduler = self._replica.loop.engine.scheduler
        return {"waiting": scheduler.queue_depth, "utilization": scheduler.utilization}

    async def check_health(self) -> None:
        await self._replica.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_replica"):
            await self._replica.stop()
