"""The engine: a scheduler, the executor that runs its steps, and its line to the cache manager."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from time import perf_counter

from kvferry.engine.adapter import Adapter
from kvferry.engine.cache.keys import STATE
from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.cache.messages import Fetch, Grant, Handoff, Home, Report, Wanted
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.executor import Executor
from kvferry.engine.execution.runner import Runner
from kvferry.engine.execution.sizing import size_cache
from kvferry.engine.kv_codec import KVCodec
from kvferry.engine.lease import Lease
from kvferry.engine.loading.drafts import widest_group
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.slots import AdapterSlots
from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.plan import Outcome
from kvferry.engine.request import TokenEvent
from kvferry.engine.scheduler import Scheduler
from kvferry.engine.speculation.draft_model import DraftModelProposer
from kvferry.engine.speculation.mtp import MtpProposer
from kvferry.engine.step import Step
from kvferry.kernels.portable import AnyUnit

ADAPTER_WAIT_SECONDS = 0.2  # for a read, while nothing else could run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    """How a replica reaches the rest of the cache. None of these waits."""

    send: Callable[[Report], "Future[Grant | None]"]  # None if no answer will come
    fetch: Callable[[Fetch], None]  # ends in a call of `Scheduler.deliver`, whether it works or not
    spill: Callable[[list[AnyUnit]], None]
    address: str = ""
    node: str = ""


def local_link(manager: CacheManager) -> Link:
    """To a manager with no other replica and no tier."""

    def send(report: Report) -> "Future[Grant | None]":
        answer: Future[Grant | None] = Future()
        answer.set_result(manager.handle(report))
        return answer

    def nowhere(_: object) -> None:
        raise AssertionError("a lone replica was told to move blocks")

    return Link(send, nowhere, nowhere)


class AdaptersOfRanks:
    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._executor, self._running = executor, scheduler.running

    def keep(self, adapters: list[Adapter]) -> dict[str, str | None]:
        """An adapter is ready once every rank has it, and has failed once any rank's read has."""
        ranks = self._executor.call(Runner.keep_adapters, adapters, 0.0 if self._running else ADAPTER_WAIT_SECONDS)
        ready = dict.fromkeys(set(ranks[0]).intersection(*ranks))
        return ready | {digest: error for states in ranks for digest, error in states.items() if error}

    def fill(self, slot: int, digest: str) -> None:
        self._executor.call(Runner.fill_adapter, slot, digest)


class Engine:
    """One thread at a time may use it."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, link: Link, codec: KVCodec, max_model_len: int
    ) -> None:
        self.scheduler, self.executor, self.codec, self.max_model_len = scheduler, executor, codec, max_model_len
        self.link = link
        self._answer: Future[Grant | None] | None = None
        self.overlaps = False  # a step is started before the last one's tokens are known
        self._in_flight: Step | None = None

    def step(self) -> list[TokenEvent] | None:
        """Advance every scheduled sequence by one batch. None if there was nothing to run."""
        if failures := self.scheduler.assign_adapters():
            return failures
        self.exchange()
        step = self.scheduler.plan(after=self._in_flight)
        if step is None and self._in_flight is None:
            self.exchange()  # planning may have preempted a sequence
            return None
        for entry in step.entries if step else ():
            entry.sequence.started = entry.sequence.started or time.monotonic()
        return self._run(step) if step and not self.overlaps else self._advance(step)

    def exchange(self, now: bool = False) -> None:
        """Take the manager's answer if it has come, and send the next report if one is due."""
        self._receive()
        if report := self.scheduler.report(now):
            self._answer = self.link.send(report)
            self._receive()

    def export_pinned(self, epoch: int, wanted: list[Wanted]) -> list[AnyUnit]:
        """Export blocks that the manager has pinned for another replica. Nothing if the pins are void."""
        return self.codec.export(wanted) if epoch == self.scheduler.lease.epoch else []

    def catch_up(self, request_id: str) -> list[TokenEvent]:
        """Commit the step in flight if it has moved the request's recurrent state on. Call it before `hand_off`."""
        is_ahead = any(each.planned > each.computed for each in self.scheduler.sequences(request_id))
        return self._advance(None) if is_ahead and self.scheduler.lease.slots else []

    def hand_off(self, request_id: str) -> dict[int, Handoff]:
        """End a request here, and keep its KV for the replica where it goes on."""
        if step := self.scheduler.plan(copies_only=True):  # its blocks may not have been swapped in yet
            self._run(step)
        handoffs = self.scheduler.hand_off(request_id)
        self.exchange()
        return handoffs

    def _run(self, step: Step) -> list[TokenEvent]:
        began = perf_counter()
        try:
            outcome = self.executor.run(step.plan)  # block moves first: the batch reads what they bring in
        except BaseException:
            self.scheduler.roll_back(step)
            raise
        events = self._commit(step, outcome)
        self.scheduler.proposer.observe(step, perf_counter() - began)
        return events

    def _advance(self, step: Step | None) -> list[TokenEvent]:
        """Start this step, and commit the one before it."""
        last, self._in_flight = self._in_flight, None
        try:
            outcome = self.executor.advance(step.plan if step else None)
        except BaseException:
            for each in filter(None, (step, last)):
                self.scheduler.roll_back(each)
            raise
        self._in_flight = step
        events = self._commit(last, outcome) if last and outcome else []
        if step and step.plan.holds_sampling:  # its forward pass runs meanwhile
            self.executor.sample_held(self.scheduler.held_samplings(step))
        return events

    def _commit(self, step: Step, outcome: Outcome) -> list[TokenEvent]:
        """A first event says how long its prompt was computed for, which tells the ingress how long it queued."""
        starts = {each.sequence.request.id: each.sequence.started for each in step.entries}
        events = self.scheduler.commit(step, outcome)
        for event in events if starts else ():
            if event.index == 0:
                event.prefill_seconds = time.monotonic() - starts[event.request_id]
        return events

    def _receive(self) -> None:
        if not (self._answer and self._answer.done()):
            return
        grant, self._answer = self._answer.result(), None
        if self.scheduler.receive(grant) and grant:
            if grant.spills:
                counters = self.scheduler.counters
                counters.spilled_blocks += len({each.block for each in grant.spills if each.group != STATE})
                counters.spilled_states += sum(each.group == STATE for each in grant.spills)
                self.link.spill(self.codec.export(grant.spills))
            for fetch in grant.fetches:
                self.link.fetch(fetch)


def start_engine(resolved: ResolvedConfig, executor: Executor, link: Link, name: str, identity: bytes) -> Engine:
    """Size and allocate the cache on ranks that have loaded their weights."""
    traits, *others = executor.call(Runner.traits)
    if any(other != traits for other in others):
        raise ConfigError(
            "The ranks' GPUs have settled on different defaults. "
            "Set dtype, max_num_batched_tokens and max_num_seqs, or use GPUs of one kind."
        )
    settings = resolved.settings.model_copy(update=traits.step_limits._asdict())
    resolved = replace(resolved, settings=settings, dtype=traits.dtype, kv_dtype=traits.kv_dtype)
    layout, max_model_len = size_cache(resolved, min(executor.call(Runner.kv_memory)))
    executor.call(Runner.allocate, layout, max_model_len)
    stores, state = resolved.kv_shapes(Shard()), resolved.state_shape(Shard())
    shapes = [stores[resolved.groups.store_of(group)] for group in range(len(layout.groups))]
    unit_bytes = max(shape.block_bytes for shape in shapes) // layout.units_per_block
    home = Home(link.address, link.node, unit_bytes, state.slot_bytes if state else 0, identity)
    keys_from = identity if settings.enable_prefix_caching else None
    scheduler = Scheduler(Lease(name, layout, home), settings.max_num_seqs, keys_from, settings.speculative_tokens)
    scheduler.ranks_count_tokens = executor.call(Runner.counts_tokens)[0]
    if settings.enable_lora:
        kept = settings.max_cpu_loras or 2 * settings.max_loras
        scheduler.adapters = AdapterSlots(AdaptersOfRanks(executor, scheduler), settings.max_loras, kept)
    if settings.speculative_config:
        scheduler.lookup = settings.speculative_config.lookup
    if draft := resolved.draft:
        kind = MtpProposer if isinstance(draft.spec, MtpSpec) else DraftModelProposer
        scheduler.proposer = kind(executor.draft, scheduler.lease, widest_group(layout.groups), draft.spec.context)
    if scheduler.max_num_seqs < settings.max_num_seqs:
        message = "The cache's %d slots of recurrent state let %d sequences run at once. For more, raise %s."
        logger.info(message, layout.num_slots, scheduler.max_num_seqs, "num_state_slots or kv_cache_size")
    codec = KVCodec(executor, layout, shapes, state.portable if state else None, identity)
    engine = Engine(scheduler, executor, link, codec, max_model_len)
    engine.overlaps = traits.overlaps and not settings.speculative_tokens  # a draft needs the last step's token
    return engine
