"""The Ingress deployment: the protocols, in front of one gateway."""

from fastapi import FastAPI
from ray import serve

from kvferry.cluster.tasks import spawn
from kvferry.deployments.gateway import Gateway, GatewaySpec
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.monitoring import routes as monitoring
from kvferry.deployments.monitoring.log_line import log_activity
from kvferry.deployments.protocols.anthropic import routes as anthropic
from kvferry.deployments.protocols.grpc.methods import GrpcMethods
from kvferry.deployments.protocols.http import create_app
from kvferry.deployments.protocols.openai import routes as openai
from kvferry.deployments.protocols.responses import routes as responses

ROUTES = (openai.add_routes, responses.add_routes, anthropic.add_routes, monitoring.add_routes)


@serve.ingress()
class IngressDeployment(GrpcMethods):
    async def __init__(self, spec: GatewaySpec) -> None:  # type: ignore[misc]
        log_to_stderr()
        self.gateway = Gateway(spec)
        self._tasks = [spawn(self.gateway.dispatcher.watch()), spawn(log_activity(self.gateway.cluster))]

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self.gateway, ROUTES)

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
