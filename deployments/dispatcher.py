"""Sees each request through to its end, on however many replicas that takes."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.config import AppSettings, Role
from kvferry.cluster.fleet import Fleet, Member
from kvferry.cluster.messages import Moved, Submission
from kvferry.cluster.routing import route
from kvferry.cluster.tasks import spawn
from kvferry.deployments.channel import Channel, Leg, Lost
from kvferry.deployments.flights import CRASHES_BEFORE_ALONE, Flight, Party
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.cache.keys import PrefixKeys
from kvferry.engine.request import Request, TokenEvent

Events = AsyncGenerator[list[TokenEvent], None]

POLL_SECONDS = 1.0
LOCATE_SECONDS = 0.05  # a slow cache manager costs a request its affinity, and no more
MOST_CRASHES = 4  # in a row, with no token between them

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, fleet: Fleet, detokenizer: DeploymentHandle[Any], identities: set[bytes], settings: AppSettings
    ) -> None:
        self.fleet, self._detokenizer = fleet, detokenizer
        self._identities, self._wait_seconds, self._limits = identities, settings.replica_wait_s, settings.limits
        self.queued = 0  # prompts that have had no token yet
        self._channels: dict[str, Channel] = {}
        # Suspects run one at a time, so that the one that kills replicas takes no other with it.
        self._quarantine = asyncio.Lock()

    @contextmanager
    def queueing(self, prompts: int) -> Iterator[Callable[[], None]]:
        """Places in the queue, and a function that gives one back early. An empty queue takes any request."""
        if self.queued and self.queued + prompts > self._limits.max_queue:
            raise Unavailable(f"The queue is full, with {self.queued:,} prompts. Try again shortly.", 429, "queue_full")

        def leave(count: int = 1) -> None:
            nonlocal prompts
            self.queued, prompts = self.queued - count, prompts - count

        self.queued += prompts
        try:
            yield leave
        finally:
            leave(prompts)

    async def start(self, requests: Sequence[Request]) -> Events:
        """The requests' events, in batches as they arrive. Closing it aborts what is unfinished."""
        batches = self._generate(requests)
        await anext(batches)  # so that a full queue is an error before any response has begun
        return batches

    async def _generate(self, requests: Sequence[Request]) -> Events:
        with self.queueing(len(requests)) as leave_queue:
            party = Party(requests, self._fly, leave_queue, self._limits.max_unread_tokens)
            try:
                yield []
                while batch := await party.next_events():
                    yield batch
            finally:
                party.end()

    async def watch(self) -> None:
        while True:
            try:
                await self.fleet.refresh()
                self.rebalance()
            except Exception:
                logger.exception("Couldn't poll the engine replicas.")
            await asyncio.sleep(POLL_SECONDS)

    def rebalance(self) -> None:
        """Move our requests off replicas that are leaving, and out of queues while another replica has room."""
        for name, channel in list(self._channels.items()):
            member = channel.member
            if name not in self.fleet.members or member.status.failure:
                self._channels.pop(name).fail(member.status.failure or "The replica has died.")
            elif channel.legs and (member.is_leaving or member.status.waiting):
                stage: Role = "prefill" if self.fleet.pools[member.status.pool].role == "prefill" else "decode"
                target = self._route(stage, {})
                legs = [leg for leg in channel.legs.values() if leg.accepted]
                if target is None or target is member:
                    continue  # they run on here until there is somewhere to go
                if not member.is_leaving:
                    state = target.candidate()
                    room = 0 if state.waiting else min(member.status.waiting, target.status.seats - state.load)
                    legs = [leg for leg in reversed(legs) if not leg.progressed.done()][: max(0, room)]
                if legs:
                    ids = [leg.id for leg in legs]
                    spawn(dock.tell(member.status.address, "move", request_ids=ids, only_waiting=not member.is_leaving))

    async def _fly(self, flight: Flight) -> None:
        stage: Role = "prefill"
        submission = Submission("", flight.request)
        while flight.choices:
            async with AsyncExitStack() as isolation:
                if flight.crashes >= CRASHES_BEFORE_ALONE:
                    await isolation.enter_async_context(self._quarantine)
                member = await self._find_replica(flight, stage, by_prefix=submission.luggage is None)
                channel, leg = self._submit(member, flight, submission)
                try:
                    signs: list[asyncio.Future[Any]] = [leg.progressed, leg.ended]
                    await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
                    await isolation.aclose()
                    outcome = await asyncio.shield(leg.ended)
                except asyncio.CancelledError:
                    channel.abort(leg)
                    raise
            if isinstance(outcome, Moved):
                submission = submission._replace(cause=outcome.cause, luggage=outcome.luggage)
                decoding = outcome.cause == "handover" or self.fleet.pools[member.status.pool].role != "prefill"
                stage = "decode" if outcome.luggage and decoding else "prefill"
            elif isinstance(outcome, Lost):
                channel.abort(leg)  # in case it was the detokenizer that died
                submission, stage = submission._replace(cause="resume", luggage=None), "prefill"
                flight.crashes += 1
                if flight.crashes >= MOST_CRASHES:
                    logger.error("Giving up on request %s: %s", flight.request.id, outcome)
                    raise Unavailable(
                        f"Engine replicas failed {MOST_CRASHES} times in a row while running this request, "
                        "so it was given up. See the server's log.",
                        500,
                    )

    def _submit(self, member: Member, flight: Flight, submission: Submission) -> tuple[Channel, Leg]:
        """A leg that the replica declines ends with no outcome, and the request is routed again."""
        name, request = member.status.name, flight.next_leg()
        if name not in self._channels or self._channels[name].is_broken:
            self._channels[name] = Channel(member, self._detokenizer)
        channel, leg = self._channels[name], Leg(request.id, len(request.choices), flight.on_event)
        channel.add(leg)

        async def send() -> None:
            handle = self.fleet.handles[member.status.pool]
            try:
                leg.accepted = await handle.submit.remote(
                    submission._replace(channel=channel.id, request=request, waited=time.monotonic() - flight.heard),
                    replica=name,
                )
            except Exception as error:
                if isinstance(error, RayTaskError) or not isinstance(error, RayError | RayServeException):
                    logger.exception("Couldn't submit request %s.", request.id)
                channel.end(leg, Lost(type(error).__name__))
            if not leg.accepted:
                member.doubted = time.monotonic()
                channel.end(leg)
            elif leg.id not in channel.legs and not leg.progressed.done():
                channel.abort(leg)  # it was given up while on its way

        spawn(send())
        return channel, leg

    async def _find_replica(self, flight: Flight, stage: Role, by_prefix: bool) -> Member:
        cached = await self._locate(flight.request) if by_prefix and len(self.fleet.serving) > 1 else {}
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait_seconds):
                while (member := self._route(stage, cached)) is None:
                    await self.fleet.next_refresh()
                return member
        raise Unavailable(f"No engine replica came up within {self._wait_seconds:g} s. See the server's log.", 503)

    def _route(self, stage: Role, cached: dict[str, int]) -> Member | None:
        candidates = [member.candidate(cached.get(member.status.name, 0)) for member in self.fleet.serving]
        name, wake = route(stage, candidates, self.fleet.pools)
        for pool in wake:
            self.fleet.wake(pool)
        return self.fleet.members[name] if name else None

    async def _locate(self, request: Request) -> dict[str, int]:
        prompt = request.prompt
        chains = [PrefixKeys(each, request.cache_salt).between(prompt, 0, len(prompt) - 1) for each in self._identities]
        if any(chains):
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(LOCATE_SECONDS):
                    return dict(await asyncio.wrap_future(self.fleet.manager.call("locate", chains)))
        return {}
