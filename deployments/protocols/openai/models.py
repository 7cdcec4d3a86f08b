"""The routes that list the models, and vLLM's that load and unload LoRA adapters."""

import time
from typing import Annotated

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from kvferry.cluster.config import AdapterName
from kvferry.deployments.gateway import Gateway
from kvferry.deployments.protocols.bodies import Body, Json
from kvferry.deployments.protocols.http import post
from kvferry.engine.adapter import Adapter


class UnloadAdapterBody(Body):
    queues = False

    lora_name: AdapterName
    lora_int_id: int | None = Field(default=None, description="Accepted, and without effect.")


class LoadAdapterBody(Body):
    queues = False

    lora_name: AdapterName
    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = Field(default=False, description="Replace an adapter of this name.")


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    model = gateway.model
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "kvferry"}
    card |= {"max_model_len": model.limits.max_model_len}

    def card_of(adapter: Adapter) -> Json:
        return card | {"id": adapter.name, "root": adapter.path, "parent": model.name}

    @app.get("/v1/models")
    async def models() -> Json:
        bases = [card | {"id": name} for name in model.settings.names]
        return {"object": "list", "data": [*bases, *map(card_of, await gateway.adapters.listed())]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if adapter := await gateway.adapters.find(name):
            return card_of(adapter)
        return card | ({"id": name} if name in model.settings.names else {})

    @post(app, "/v1/load_lora_adapter", LoadAdapterBody)
    async def load_lora_adapter(body: LoadAdapterBody) -> Response:
        """Check a LoRA adapter, and let requests choose it by its name."""
        await gateway.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @post(app, "/v1/unload_lora_adapter", UnloadAdapterBody)
    async def unload_lora_adapter(body: UnloadAdapterBody) -> Response:
        """Take no more requests for an adapter. Those that have begun run to their end."""
        await gateway.adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
