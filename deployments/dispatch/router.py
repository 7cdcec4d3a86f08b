"""Finds a request its engine replica, and keeps one channel to each."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from ray.exceptions import RayError

from kvferry.cluster.config import Role
from kvferry.cluster.directory import ReplicaDirectory, ReplicaEntry
from kvferry.cluster.frontends import Frontend
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.manager_actor import ManagerActor
from kvferry.cluster.messages import Move
from kvferry.cluster.routing import ADAPTER_TOKENS, route
from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.channel import Attempt, Channel
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.request import Request

LOCATE_SECONDS = 0.05  # a slow cache manager costs a request its affinity, and no more


@dataclass
class Router:
    directory: ReplicaDirectory
    detokenizer: Frontend
    identities: Collection[bytes]
    wait_seconds: float
    _channels: dict[str, Channel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.directory.on_departure = self._close_channel

    async def channel_for(self, request: Request, stage: Role, by_prefix: bool) -> Channel:
        """The channel to the best replica for this stage. It waits for one to come up."""
        cached = await self._locate(request) if by_prefix and len(self.directory.serving) > 1 else {}
        for name, each in self.directory.replicas.items():
            if request.adapter and request.adapter.digest in each.status.adapters:
                cached[name] = cached.get(name, 0) + ADAPTER_TOKENS
        try:
            async with asyncio.timeout(self.wait_seconds):
                while (replica := self._route(stage, cached)) is None:
                    await self.directory.next_refresh()
        except TimeoutError:
            message = f"No engine replica came up within {self.wait_seconds:g} s. See the server's log."
            raise Unavailable(message, 503) from None
        name, pool = replica.status.name, replica.status.pool
        if name not in self._channels or self._channels[name].is_broken:
            self._channels[name] = Channel(replica, self.directory.handles[pool], self.detokenizer)
        return self._channels[name]

    def stage_of(self, replica: ReplicaEntry) -> Role:
        """The stage at which a request goes on when it moves away from this replica with its KV."""
        return "prefill" if self.directory.pools[replica.status.pool].role == "prefill" else "decode"

    def rebalance(self) -> None:
        """Move our requests off replicas that are leaving, and out of queues while another replica has room."""
        for name, channel in list(self._channels.items()):
            replica, status = channel.replica, channel.replica.status
            if status.failure:
                self._close_channel(name, status.failure)
            elif channel.attempts and (replica.is_leaving or status.waiting):
                by_stage: dict[Role, list[Attempt]] = {}
                for attempt in channel.attempts.values():
                    if attempt.accepted and (replica.is_leaving or not attempt.progressed.done()):
                        by_stage.setdefault(self.stage_of(replica) if attempt.has_kv else "prefill", []).append(attempt)
                for stage, attempts in by_stage.items():
                    self._move(replica, stage, attempts)
        any(map(self._leave_overflow, self._channels.values()))  # one at a time: the next poll shows what room is left

    def _leave_overflow(self, channel: Channel) -> bool:
        """Move requests from an overflow pool, with their KV, as far as an ordinary replica has room. Oldest first."""
        replica, pools = channel.replica, self.directory.pools
        if not (channel.attempts and pools[replica.status.pool].overflow) or replica.is_leaving:
            return False
        target = self._route(self.stage_of(replica), {})
        if target is None or (pool := pools[target.status.pool]).overflow:
            return False
        state, moving = target.candidate(), []
        room = 0 if state.waiting else target.status.max_num_seqs - state.load
        for attempt in channel.attempts.values():
            if attempt.accepted and (attempt.has_kv or pool.does("prefill")) and attempt.sequences <= room:
                moving.append(attempt.id)
                room -= attempt.sequences
        if moving:
            spawn(rpc.tell(replica.status.address, Move(moving, only_waiting=False)))
        return bool(moving)

    def _close_channel(self, name: str, cause: str) -> None:
        if channel := self._channels.pop(name, None):
            channel.fail(cause)

    def _move(self, replica: ReplicaEntry, stage: Role, attempts: list[Attempt]) -> None:
        """Move those for which there is room at the stage at which they would go on. The newest leave a queue first."""
        target = self._route(stage, {})
        if target is None or target is replica:
            return  # they run on here until there is somewhere to go
        if not replica.is_leaving:
            state = target.candidate()
            room = 0 if state.waiting else min(replica.status.waiting, target.status.max_num_seqs - state.load)
            attempts = attempts[::-1][: max(0, room)]
        if attempts:
            move = Move([each.id for each in attempts], only_waiting=not replica.is_leaving)
            spawn(rpc.tell(replica.status.address, move))

    def _route(self, stage: Role, cached: dict[str, int]) -> ReplicaEntry | None:
        candidates = [each.candidate(cached.get(each.status.name, 0)) for each in self.directory.serving]
        name, wake = route(stage, candidates, self.directory.pools)
        for pool in wake:
            self.directory.wake(pool)
        return self.directory.replicas[name] if name else None

    async def _locate(self, request: Request) -> dict[str, int]:
        prompt = request.prompt
        chains = [request.prefix_keys(each).between(prompt, 0, len(prompt) - 1) for each in self.identities]
        if any(chains):
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(LOCATE_SECONDS):
                    return dict(await asyncio.wrap_future(self.directory.manager.call(ManagerActor.locate, chains)))
        return {}
