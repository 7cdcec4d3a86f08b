"""The Ingress deployment."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from kvferry.deployments.gateway import Gateway, GatewaySpec
from kvferry.deployments.grpc.service import GrpcMethods
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.openai.routes import create_app


@serve.ingress()
class IngressDeployment(GrpcMethods):
    async def __init__(  # type: ignore[misc]
        self,
        spec: GatewaySpec,
        tokenizer: DeploymentHandle[Any],
        detokenizer: DeploymentHandle[Any],
        engines: Mapping[str, DeploymentHandle[Any]],
    ) -> None:
        log_to_stderr()
        self.gateway = Gateway(spec, tokenizer, detokenizer, engines)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self.gateway)

    async def __del__(self) -> None:
        self.gateway.close()
