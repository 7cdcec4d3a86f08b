"""The Ingress deployment: the protocols, in front of one gateway."""

import asyncio
import sys

from fastapi import FastAPI
from ray import serve

from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.tasks import spawn
from kvferry.deployments.gateway import Gateway, GatewaySpec
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.monitoring import routes as monitoring
from kvferry.deployments.monitoring.log_line import log_activity
from kvferry.deployments.offloading import SWITCH_SECONDS
from kvferry.deployments.protocols.anthropic import routes as anthropic
from kvferry.deployments.protocols.grpc.methods import GrpcMethods
from kvferry.deployments.protocols.http import create_app
from kvferry.deployments.protocols.openai import models
from kvferry.deployments.protocols.openai import routes as openai
from kvferry.deployments.protocols.responses import routes as responses
from kvferry.deployments.shutdown import Shutdown
from kvferry.deployments.telemetry.totals import Totals

ROUTES = (openai.add_routes, models.add_routes, responses.add_routes, anthropic.add_routes, monitoring.add_routes)


@serve.ingress()
class IngressDeployment(GrpcMethods):
    async def __init__(self, spec: GatewaySpec) -> None:  # type: ignore[misc]
        log_to_stderr()
        sys.setswitchinterval(SWITCH_SECONDS)
        heartbeat = start_heartbeat("an ingress")
        self.gateway = Gateway(spec)
        monitor = self.gateway.monitor
        await monitor.update()  # or else a replacement would first report that all is down
        heartbeat.follow_loop()
        self._shutdown = Shutdown(self.gateway.dispatcher, monitor, spec.model.settings.shutdown_grace_s)
        self._tasks = [
            spawn(self._shutdown.watch()),
            spawn(self.gateway.dispatcher.watch()),
            spawn(monitor.watch()),
            spawn(self.gateway.streams.keep_connected()),
            spawn(log_activity(monitor.cluster)),
        ]
        if spec.model.settings.frontend_replicas > 1:
            self._tasks.append(spawn(self._follow_other_ingresses()))

    async def shut_down(self, seconds: float) -> int:
        """For the launcher: refuse new requests, and give the open ones this long. Returns their number."""
        self._shutdown.begin(seconds, refuse=True)
        return self.gateway.dispatcher.open_calls

    async def request_totals(self) -> dict[str, Totals]:
        """For the other ingresses."""
        return self.gateway.recorder.totals.copies()

    async def _follow_other_ingresses(self) -> None:
        own = serve.get_replica_context()
        ingresses = await asyncio.to_thread(serve.get_deployment_handle, own.deployment, own.app_name)
        await self.gateway.recorder.totals.follow(ingresses)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self.gateway, ROUTES)

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.to_thread(self.gateway.recorder.close)
