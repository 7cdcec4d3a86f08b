"""What the ingress does, whatever the protocol."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.config import Role
from kvferry.cluster.fleet import ANSWER_SECONDS, Fleet
from kvferry.cluster.manager_actor import ManagerSpec, ManagerView
from kvferry.cluster.tasks import spawn
from kvferry.deployments.access import ApiKey
from kvferry.deployments.dispatcher import Dispatcher
from kvferry.deployments.monitoring.log_line import log_activity
from kvferry.deployments.openai.api import Api, ServedModel
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.counters import Counters
from kvferry.engine.errors import InvalidRequest

TEXT_ATTEMPTS = 4


@dataclass(frozen=True)
class GatewaySpec:
    model: ServedModel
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
        self.api, self.key, self._settings = Api(spec.model, self._ask_text), ApiKey(), spec.model.settings
        self._tokenizer, self._detokenizer = tokenizer, detokenizer
        self._fleet = Fleet(self._settings.pools, engines, spec.manager.connect())
        self.dispatcher = Dispatcher(self._fleet, detokenizer, set(spec.identities), self._settings)
        self._manager_pid: int | None = None
        self._chores = [spawn(self.dispatcher.watch()), spawn(log_activity(self.cluster))]
        self.key.warn_if_exposed()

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
            pools = {name: pool for name, pool in self._settings.pools.items() if pool.does(stage)}
            if not any(name in up or (pool.min_replicas == 0 and name not in failed) for name, pool in pools.items()):
                problems.append(f"No engine replica is ready to {stage}.")
        return problems

    async def cluster(self) -> dict[str, Any]:
        """`blocks` is null for a replica that the cache manager can't tell of."""
        view = ManagerView(self._manager_pid or 0, {}, {}, {})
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
                "swapped": view.swapped.get(name, (0, 0))[0],
                "swap_blocks": view.swapped.get(name, (0, 0))[1],
                "blocks": view.blocks[name]._asdict() if name in view.blocks else None,
            }
            for name, member in self._fleet.members.items()
        ]
        gpus = {gpu["uuid"]: gpu for member in self._fleet.members.values() for gpu in member.status.gpus}
        shown = {"role", "overflow", "min_replicas", "max_replicas"}
        return {
            "model": self.api.model.name,
            "pools": {name: pool.model_dump(include=shown) for name, pool in self._settings.pools.items()},
            "queued": self.dispatcher.queued,
            "replicas": replicas,
            "gpus": list(gpus.values()),
            "cache_manager": {"pid": view.pid or None},
            "tiers": [{"node": node} | sizes for node, sizes in view.tiers.items()],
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
        for chore in self._chores:
            chore.cancel()

    async def _ask_text(self, method: str, *arguments: Any) -> Any:
        """These calls change nothing, so one that a dying replica took with it is simply made again."""
        deployment = self._detokenizer if method in ("decode", "echo") else self._tokenizer
        for attempt in range(TEXT_ATTEMPTS):
            try:
                with self.dispatcher.queueing(1):
                    async with asyncio.timeout(self._settings.replica_wait_s):
                        answer = await deployment.call.remote(method, *arguments)
            except RayTaskError as error:  # it is alive, and would fail again
                raise RuntimeError(f"The {method} call failed.") from error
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
