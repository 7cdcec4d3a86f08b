"""The LoRA adapters that requests can name: those of the config, and those loaded since."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from ray.exceptions import RayError
from ray.experimental import internal_kv

from kvferry.cluster.config import LONGEST_ADAPTER_NAME
from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.lora.files import read_weights
from kvferry.engine.lora.peft import check_adapter

T = TypeVar("T")

NAMESPACE = "kvferry"
UNLOADED = b"null"  # hides an adapter of the config
ANSWER_SECONDS = 10.0


class AdapterDirectory:
    """Changes are kept in Ray's own key-value store. Every ingress sees them at once, and they outlive any of ours."""

    def __init__(self, model: ServedModel, scope: str) -> None:
        """`scope` names the application and its model."""
        self._model, self._prefix = model, f"adapters/v1/{scope}/"
        self._may_change = model.settings.allow_runtime_lora_updating
        self._loading = asyncio.Lock()  # a load holds a whole file in memory

    async def find(self, name: str | None) -> Adapter | None:
        """None for the base model."""
        if not name or self._model.is_base(name):
            return None
        if adapter := await self._look_up(name) if self._may_change else self._model.adapters.get(name):
            return adapter
        raise self._model.not_found(name)

    async def listed(self) -> list[Adapter]:
        adapters = await _ask(self._read_all) if self._may_change else self._model.adapters.values()
        return list(adapters)

    async def load(self, name: str, path: str, replace: bool) -> None:
        self._check_allowed()
        if self._model.is_base(name):
            raise InvalidRequest(f"'{name}' is the base model's name. Give the adapter another.", "lora_name")
        async with self._loading:
            if not replace and await self._look_up(name):
                message = f"The adapter '{name}' is loaded already. Unload it first, or set load_inplace to true."
                raise InvalidRequest(message, "lora_name")
            await self._write(name, json.dumps(asdict(await asyncio.to_thread(self._check, name, path))).encode())

    async def unload(self, name: str) -> None:
        """Requests carry their adapter's record, so those that have begun go on."""
        self._check_allowed()
        if not await self._look_up(name):
            message = f"No adapter '{name}' is loaded. /v1/models lists those that are."
            raise InvalidRequest(message, "lora_name", "model_not_found")
        if name in self._model.adapters:
            await self._write(name, UNLOADED)
        else:
            await _ask(internal_kv._internal_kv_del, self._key(name), namespace=NAMESPACE)

    def _check_allowed(self) -> None:
        if not self._may_change:
            message = "This server's adapters are fixed. Start it with allow_runtime_lora_updating."
            raise Unavailable(message, 403, "lora_updating_disabled")

    def _check(self, name: str, path: str) -> Adapter:
        assert self._model.base_modules
        try:
            adapter = check_adapter(name, path, self._model.base_modules, keep_copy=True)
            read_weights(adapter)  # makes the copy now: a trainer may remove the folder once it has our answer
        except ConfigError as error:
            raise InvalidRequest(str(error), "lora_path") from None
        return adapter

    async def _look_up(self, name: str) -> Adapter | None:
        return await _ask(self._read, name) if len(name) <= LONGEST_ADAPTER_NAME else None

    async def _write(self, name: str, record: bytes) -> None:
        await _ask(internal_kv._internal_kv_put, self._key(name), record, namespace=NAMESPACE)

    def _read(self, name: str) -> Adapter | None:
        record = internal_kv._internal_kv_get(self._key(name), namespace=NAMESPACE)
        if record is None:
            return self._model.adapters.get(name)
        return None if record == UNLOADED else Adapter(**json.loads(record))

    def _read_all(self) -> list[Adapter]:
        keys = internal_kv._internal_kv_list(self._prefix, namespace=NAMESPACE)
        changed = sorted(json.loads(key[len(self._prefix.encode()) :]) for key in keys)
        return list(filter(None, map(self._read, dict.fromkeys([*self._model.adapters, *changed]))))

    def _key(self, name: str) -> str:
        return self._prefix + json.dumps(name)


async def _ask(call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await asyncio.to_thread(call, *arguments, **keywords)
    except (RayError, TimeoutError):
        raise Unavailable("Ray's head, which keeps the list of adapters, doesn't answer. Try again.", 503) from None
