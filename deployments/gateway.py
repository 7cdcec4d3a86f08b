"""What the ingress does, whatever the protocol."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.config import AppSettings, Role
from kvferry.cluster.fleet import ANSWER_SECONDS, Fleet
from kvferry.cluster.manager_actor import ManagerSpec, ManagerView
from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatcher import Dispatcher, Unavailable
from kvferry.engine.counters import Counters
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.params import SamplingParams

TEXT_ATTEMPTS = 4


@dataclass(frozen=True)
class GatewaySpec:
    settings: AppSettings
    limits: Limits
    identities: frozenset[bytes]
    manager: ManagerSpec


class Gateway:
    def __init__(
        self,
        spec: GatewaySpec,
        tokenizer: DeploymentHandle[Any],
        detokenizer: DeploymentHandle[Any],
        engines: Mapping[str, DeploymentHandle[Any]],
    ) -> None:
        self.settings, self.limits = spec.settings, spec.limits
        self.model_name = spec.settings.served_model_name or spec.settings.model
        self._tokenizer, self._detokenizer = tokenizer, detokenizer
        self._fleet = Fleet(spec.settings.pools, engines, spec.manager.connect())
        self.dispatcher = Dispatcher(self._fleet, detokenizer, set(spec.identities), spec.settings.replica_wait_s)
        self._seeds = random.Random(spec.settings.engine.seed)
        self._manager_pid: int | None = None
        self._watch = spawn(self.dispatcher.watch())

    async def encode(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        return list(await self._ask(self._tokenizer.encode, texts, add_special_tokens))

    async def encode_chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        return list((await self._ask(self._tokenizer.encode_chat, messages, options))[0])

    async def decode(self, prompts: list[list[int]], param: str) -> list[tuple[str, bytes]]:
        for ids in prompts:
            self.limits.check_ids(ids, param)
        return list(await self._ask(self._detokenizer.decode, prompts))

    def make_requests(
        self, name: str, prompts: Sequence[list[int]], params: SamplingParams, exact: bool, salt: str | None
    ) -> list[Request]:
        """With `exact`, a `max_tokens` that overruns the context is an error, and isn't cut."""
        for prompt in prompts:
            if exact and len(prompt) + (params.max_tokens or 0) > self.limits.max_model_len:
                raise self.limits.too_long(len(prompt), params.max_tokens or 0)
        return [
            self.limits.make_request(f"{name}-{n}", ids, params, self._seeds, salt) for n, ids in enumerate(prompts)
        ]

    async def problems(self) -> list[str]:
        """What keeps a request from being served, or from queueing at a pool that is scaled to zero."""
        calls = {
            "tokenizer": self._tokenizer.ping.remote(),
            "detokenizer": self._detokenizer.ping.remote(),
            "cache manager": asyncio.wrap_future(self._fleet.manager.call("forget", [])),
        }
        answered, _ = await asyncio.gather(asyncio.gather(*map(_answers, calls.values())), spawn(self._fleet.refresh()))
        problems = [f"The {name} doesn't answer." for name, ok in zip(calls, answered, strict=True) if not ok]
        up = {member.status.pool for member in self._fleet.serving}
        failed = {member.status.pool for member in self._fleet.members.values() if member.status.failure}
        stages: tuple[Role, ...] = ("prefill", "decode")
        for stage in stages:
            pools = {name: pool for name, pool in self.settings.pools.items() if pool.does(stage)}
            if not any(name in up or (pool.min_replicas == 0 and name not in failed) for name, pool in pools.items()):
                problems.append(f"No engine replica is ready to {stage}.")
        return problems

    async def cluster(self) -> dict[str, Any]:
        """`blocks` is null for a replica that the cache manager can't tell of."""
        view = ManagerView(self._manager_pid or 0, {}, {})
        await asyncio.shield(spawn(self._fleet.refresh()))
        with suppress(RayError, TimeoutError):
            async with asyncio.timeout(1):
                view = await asyncio.wrap_future(self._fleet.manager.call("view"))
        self._manager_pid = view.pid
        replicas = [
            {
                "id": name,
                "pool": member.status.pool,
                "pid": member.status.pid,
                "rank_pids": member.status.rank_pids,
                "state": "failed" if member.status.failure else "draining" if member.is_leaving else "serving",
                "running": member.status.running,
                "waiting": member.status.waiting,
                "blocks": view.blocks[name]._asdict() if name in view.blocks else None,
            }
            for name, member in self._fleet.members.items()
        ]
        return {
            "replicas": replicas,
            "cache_manager": {"pid": view.pid or None},
            "tiers": [{"node": node, "units": units} for node, units in view.tier_units.items()],
            "counters": {field.name: 0 for field in fields(Counters)} | self._fleet.counters(),
        }

    async def drain(self, replica: str) -> bool:
        """False if there is no such replica."""
        await asyncio.shield(spawn(self._fleet.refresh()))
        if (member := self._fleet.members.get(replica)) is None:
            return False
        await dock.tell(member.status.address, "retire")
        await asyncio.shield(spawn(self._fleet.refresh()))
        self.dispatcher.rebalance()
        return True

    def close(self) -> None:
        self._watch.cancel()

    async def _ask(self, method: DeploymentHandle[Any], *arguments: Any) -> Any:
        """These calls change nothing, so one that a dying replica took with it is simply made again."""
        for attempt in range(TEXT_ATTEMPTS):
            try:
                async with asyncio.timeout(self.settings.replica_wait_s):
                    answer = await method.remote(*arguments)
            except (RayError, RayServeException):
                await asyncio.sleep(0.2 * 2**attempt)
            except TimeoutError:
                break
            else:
                if isinstance(answer, InvalidRequest):
                    raise answer
                return answer
        raise Unavailable("The tokenizer or detokenizer keeps failing. See the server's log.", 503)


async def _answers(call: Any) -> bool:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await call
    except (RayError, RayServeException, TimeoutError):
        call.cancel()
        return False
    return True
