"""One request's way through the engine replicas: its attempts, moves and resumptions."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from kvferry.cluster.config import Role
from kvferry.cluster.messages import Moved, Phase, Submission
from kvferry.deployments.dispatch.channel import Attempt, Channel, Lost
from kvferry.deployments.dispatch.router import Router
from kvferry.deployments.dispatch.turns import Turns
from kvferry.deployments.refusals import Unavailable
from kvferry.deployments.telemetry.record import AttemptRecord, Cause, RequestRecord
from kvferry.engine.cache.messages import Handoff
from kvferry.engine.request import Request, TokenEvent

# Both count crashes in a row, with no token between them.
CRASHES_BEFORE_ALONE = 2
MOST_CRASHES = 4
CAUSES: dict[Phase, Cause] = {Phase.NEW: "queue", Phase.HANDED_OVER: "handover"}
LONGEST_REASON = 200

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    """What the requests of one call share."""

    router: Router
    quarantine: asyncio.Lock
    turns: Turns
    deliver: Callable[[TokenEvent, bool], None]  # also says whether the request has left the queue
    record: RequestRecord


class RequestState:
    """A request and the tokens that it has delivered, which is all that another replica needs to go on with it."""

    def __init__(self, request: Request, call: Call) -> None:
        self._request, self._call, self._router = request, call, call.router
        self._choices = {choice: list(tokens) for choice, tokens in request.choices.items()}  # the unfinished ones
        self._phase = Phase.RESUMING if any(self._choices.values()) else Phase.NEW
        self._stage: Role = "prefill"
        self._handoffs: dict[int, Handoff] = {}
        self._holders: list[tuple[Channel, Attempt]] = []  # earlier attempts, whose replicas keep its KV
        self._crashes, self._heard = 0, time.monotonic()
        self._numbers = itertools.count()
        self._decodes = False  # whether its present replica does
        self._attempts: list[AttemptRecord] = []
        call.record.attempts.append(self._attempts)

    async def run(self) -> None:
        """Returns when every choice has finished. Cancelling it aborts the request."""
        try:
            while self._choices:
                channel, attempt, outcome = await self._attempt()
                self._note(channel, attempt, outcome)
                if isinstance(outcome, Moved):
                    self._move(channel, attempt, outcome)
                elif isinstance(outcome, Lost):
                    channel.abort(attempt)  # in case it was the detokenizer that died
                    self._resume(outcome)
        finally:
            self._release_handoffs()

    async def _attempt(self) -> tuple[Channel, Attempt, Moved | Lost | None]:
        """Run on one replica. There is no outcome if the request finishes there, or if the replica declines it."""
        alone = self._crashes >= CRASHES_BEFORE_ALONE
        async with AsyncExitStack() as isolation:
            if alone:
                await isolation.enter_async_context(self._call.quarantine)
            await self._call.turns.take()
            channel = await self._router.channel_for(self._request, self._stage, by_prefix=not self._handoffs)
            # Each attempt has an id of its own, so that nothing from an earlier one can be taken for it.
            choices = {choice: list(tokens) for choice, tokens in self._choices.items()}
            request = replace(
                self._request, id=f"{self._request.id}/{next(self._numbers)}", choices=choices, alone=alone
            )
            status = channel.replica.status
            self._decodes = self._router.stage_of(channel.replica) == "decode"
            self._attempts.append(AttemptRecord(status.name, status.pool))
            waited = time.monotonic() - self._heard
            attempt = channel.submit(
                Submission(channel.id, request, self._phase, self._handoffs, waited), self._on_event
            )
            try:
                signs: list[asyncio.Future[Any]] = [attempt.progressed, attempt.ended]
                await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
                await isolation.aclose()
                return channel, attempt, await asyncio.shield(attempt.ended)
            except asyncio.CancelledError:
                channel.abort(attempt)
                raise

    def _note(self, channel: Channel, attempt: Attempt, outcome: Moved | Lost | None) -> None:
        """Record how the last attempt ended."""
        noted = self._attempts[-1]
        noted.end = time.monotonic()
        if isinstance(outcome, Lost):
            noted.cause, noted.reason = "failure", str(outcome)[:LONGEST_REASON]
        elif isinstance(outcome, Moved):
            migration: Cause = "drain" if channel.replica.is_leaving else "overflow"
            noted.cause = CAUSES.get(outcome.phase, migration)
        elif self._choices and not attempt.accepted:  # it was declined
            self._attempts.pop()

    def _move(self, channel: Channel, attempt: Attempt, moved: Moved) -> None:
        self._phase, self._stage = moved.phase, "prefill"
        self._handoffs = {choice: each for choice, each in moved.handoffs.items() if choice in self._choices}
        self._holders += [(channel, attempt)] if moved.handoffs else []
        if not self._handoffs:
            self._release_handoffs()
        else:
            self._stage = "decode" if moved.phase is Phase.HANDED_OVER else self._router.stage_of(channel.replica)

    def _resume(self, lost: Lost) -> None:
        self._release_handoffs()
        self._phase, self._stage = Phase.RESUMING, "prefill"
        self._crashes += 1
        if self._crashes >= MOST_CRASHES:
            logger.error("Giving up on request %r: %s", self._call.record.id, lost)
            raise Unavailable(
                f"Engine replicas failed {MOST_CRASHES} times in a row while running this request, "
                "so it was given up. See the server's log.",
                500,
            )

    def _on_event(self, event: TokenEvent) -> bool:
        self._crashes, self._heard = 0, time.monotonic()
        self._choices[event.choice] += event.token_ids
        if event.finish_reason:
            del self._choices[event.choice]
        if self._handoffs:  # this choice has its KV now
            self._handoffs = {choice: each for choice, each in self._handoffs.items() if choice != event.choice}
            if not self._handoffs:
                self._release_handoffs()
        event.request_id = self._request.id
        self._call.deliver(event, self._decodes or not self._choices)
        return not self._choices

    def _release_handoffs(self) -> None:
        for channel, attempt in self._holders:
            channel.abort(attempt)
        self._handoffs, self._holders = {}, []
