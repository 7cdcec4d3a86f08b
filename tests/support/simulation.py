"""Real engines and a real cache manager, with a toy model, on a network that a seed controls.

The toy's KV for a token is a hash of everything up to it, and its next token depends on all the KV that it can see.
So a block that is read unwritten, or after someone else has written it, changes a reply.
A hybrid toy also has recurrent state, which must be the hash of exactly the tokens before a chunk.
"""

import heapq
import itertools
import random
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from kvferry.engine.cache.keys import NO_KEY, STATE
from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.cache.messages import Home
from kvferry.engine.cache.spec import CacheSpec
from kvferry.engine.cache.transfers import Tier
from kvferry.engine.core import Engine, Link
from kvferry.engine.execution.batches import BatchBuilder
from kvferry.engine.execution.executor import Executor
from kvferry.engine.execution.runner import Runner
from kvferry.engine.kv_codec import KVCodec
from kvferry.engine.lease import Lease
from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Chunk, Outcome, Sample
from kvferry.engine.request import Request
from kvferry.engine.sampling.ngram import NgramProposer
from kvferry.engine.scheduler import Scheduler
from kvferry.kernels.operands import KVShape

IDENTITY = bytes(32)
LONGEST = 200


def chain(before, token):
    return (before * 31 + token) % 1_000_003 + 1  # never 0, which marks an unwritten slot


def next_token(seen, choice):
    return (seen + 7 * choice) % 50


def expected_reply(request, choice, windows):
    hashes = list(itertools.accumulate(request.prompt, chain, initial=0))[1:]
    reply = []
    while len(reply) < request.params.max_tokens:
        reply.append(next_token(sum(sum(hashes[-(window or 0) :]) for window in windows), choice))
        hashes.append(chain(hashes[-1], reply[-1]))
    return reply


class Interrupted(Exception):
    pass


class ToyModel(Executor):
    """A slot's key is its hash, and its value is its layer group."""

    carried = 0  # rows whose token the host didn't know, in all toys

    def __init__(self, layout):
        self.layout = layout
        self.blocks = np.zeros((layout.num_blocks, 2, layout.block_size), np.int32)
        self.swap = np.zeros((layout.num_swap_blocks, 2, layout.block_size), np.int32)
        self.states = np.zeros(layout.num_slots, np.int32)
        self.swapped_states = np.zeros(layout.num_swap_slots, np.int32)
        self.interrupt = False
        self._last, self._sampled = None, []
        self._batches, self._choices = BatchBuilder(layout, layout.chunk), {}

    def call(self, method, numbers, group=None):
        if method is Runner.export_state:
            return [self.states[[numbers]].reshape(1, 1, 1).view(np.float32)]
        assert method is Runner.export
        return [self.blocks[numbers][:, None, :, :, None, None].view(np.uint8)]

    def run(self, plan):
        if self.interrupt == "early":
            raise Interrupted
        for kind, source, target, data, group in plan.copies:
            device, swap = (self.states, self.swapped_states) if group == STATE else (self.blocks, self.swap)
            origin = swap if kind == "swap_in" else device
            contents = data.view(np.int32).reshape(device.shape[1:]) if kind == "import" else origin[source]
            (swap if kind == "swap_out" else device)[target] = contents
        chunks, seen, row = self._chunks(plan), {}, 0
        for chunk in chunks:
            groups = [self._attend(chunk, group, table) for group, table in enumerate(chunk.tables)]
            seen |= dict(enumerate(map(sum, zip(*groups, strict=True)), row))
            row += len(chunk.token_ids)
        if self.layout.num_slots:
            self._recur(chunks)
        if self.interrupt:
            raise Interrupted
        numbers = plan.decodes.numbers if plan.decodes else []
        tokens = [next_token(seen[row], self._choices[number]) for row, number in enumerate(numbers)]
        tokens += [next_token(seen[sampling.row], sampling.choice) for sampling in plan.samplings]
        self._sampled = tokens or self._sampled
        return Outcome([Sample(token, None) for token in tokens], [])

    def advance(self, plan):
        last, self._last = self._last, None
        self._last = plan and self.run(plan)
        return last

    def _chunks(self, plan):
        """The decodes as chunks too, from the batch that a rank would build, with the carried tokens filled in."""
        chunks = plan.chunks
        if decodes := plan.decodes:
            self._choices |= {each.number: each.choice for each in decodes.joined}
            tables = self._batches.build(plan, None).tables.swapaxes(0, 1)
            rows = zip(
                decodes.positions, decodes.token_ids, tables, decodes.states or itertools.repeat(None), strict=False
            )
            chunks = [Chunk(start, [token], list(own), state) for start, token, own, state in rows] + chunks
        ToyModel.carried += sum(chunk.token_ids[0] < 0 for chunk in chunks)
        return [
            chunk._replace(token_ids=[self._sampled[~each] if each < 0 else each for each in chunk.token_ids])
            for chunk in chunks
        ]

    def _recur(self, chunks):
        """The KV's hashes, which the replies depend on, say what the state has to be."""
        used = [slot for chunk in chunks for slot in {chunk.state.source, *chunk.state.targets.values()} - {-1}]
        assert len(used) == len(set(used)), "two sequences share a slot"
        for start, tokens, (table, *_), (source, targets), *_ in chunks:
            places, offsets = np.divmod(np.arange(start + len(tokens)), self.layout.block_size)
            hashes = [0, *self.blocks[np.array(table)[places], 0, offsets]]
            assert (0 if source < 0 else self.states[source]) == hashes[start], "a sequence has the wrong state"
            assert len(set(targets.values())) == len(targets) and all(start < each for each in targets)
            for position, slot in targets.items():
                self.states[slot] = hashes[position]

    def close(self):
        pass

    def _attend(self, chunk, group, table):
        layout, end = self.layout, chunk.start + len(chunk.token_ids)
        first = layout.groups[group].oldest_seen(chunk.start)
        places, offsets = np.divmod(np.arange(first, end), layout.block_size)
        blocks, old = np.array(table)[places], chunk.start - first
        assert (blocks != HOLE).all(), "a block inside the window was given back"
        keys, groups = self.blocks[blocks[:old], :, offsets[:old]].T
        assert keys.all() and (groups == group).all(), "a slot was read before it was written"
        new = list(itertools.accumulate(chunk.token_ids, chain, initial=int(keys[-1]) if old else 0))[1:]
        self.blocks[blocks[old:], 0, offsets[old:]], self.blocks[blocks[old:], 1, offsets[old:]] = new, group
        sums = [0, *itertools.accumulate([*keys.tolist(), *new])]
        return [
            sums[at + 1 - first] - sums[layout.groups[group].oldest_seen(at) - first] for at in range(chunk.start, end)
        ]


class World:
    """Time is counted in ticks. In one, each replica takes a step."""

    def __init__(self, seed, replicas=1, tier=False, faults=0.0, speculative_tokens=0, hybrid=False, overlaps=False):
        self.random = random.Random(seed)
        self.windows = self.random.choice([(None,), (None,), (24, None), (40,), (17, 17, None)])
        self.windows = (None,) * len(self.windows) if hybrid else self.windows
        self.hybrid, self.overlaps = hybrid, overlaps
        self.faults, self.now, self.speculative_tokens = faults, 0, speculative_tokens
        self.manager = CacheManager(0, "always")
        self.paused = False
        self.tier = {} if tier else None
        self.engines, self.draining = {}, {}
        self._attempts = {}  # the id by which each request's replica knows it
        self.requests, self.replies, self.homes = {}, {}, {}  # homes: the unfinished requests' replicas
        self.happened = Counter()
        self._departed = Counter()
        self._agenda, self._numbers = [], itertools.count()
        self._stems = [[self.random.randrange(50) for _ in range(150)] for _ in range(3)]
        for _ in range(replicas):
            self.add_replica()

    def add_replica(self, **sizes):
        choose, name = self.random.choice, f"replica-{next(self._numbers)}"
        layout = CacheLayout(
            choose([16, 32]),
            tuple(CacheSpec(1, 1, each) for each in self.windows),
            0,
            choose([0, 6, 60]),
            choose([7, 32, 100]),
        )
        layout = replace(layout, num_blocks=layout.peak_blocks(LONGEST) + choose([0, 3, 30]))
        if self.hybrid:
            layout = replace(layout, num_slots=choose([1, 3, 8, 20, 60]), num_swap_slots=choose([0, 2, 8, 8]))
        layout = replace(layout, **sizes)
        model, lease = ToyModel(layout), Lease(name, layout, Home(name, "node", 128, 4 * self.hybrid))
        shapes = [KVShape(1, layout.block_size, 1, 1, torch.float32)] * len(layout.groups)
        codec = KVCodec(model, layout, shapes, (1, 1, 1) if self.hybrid else None, IDENTITY)
        link = Link(self._send, lambda order: self._fetch(name, order), lambda units: self._later(self._store, units))
        scheduler = Scheduler(lease, choose([2, 5, 64]), IDENTITY, self.speculative_tokens)
        self.engines[name] = Engine(scheduler, model, link, codec, LONGEST)
        self.engines[name].overlaps = self.overlaps
        return name

    def submit(self, length=None, max_tokens=None, n=None, prompt=None, replica=None):
        length = length or self.random.choice([1, 16, 32, self.random.randrange(1, 140)])
        stem = self.random.choice(self._stems)[: self.random.choice([0, 40, length, length])][:length]
        prompt = prompt or stem + [self.random.randrange(50) for _ in range(length - len(stem))]
        params = SamplingParams(
            n=n or self.random.choice([1, 1, 1, 3]), max_tokens=max_tokens or self.random.randrange(1, 60)
        )
        request = Request(f"request-{next(self._numbers)}", prompt, params, frozenset(), {})
        self.requests[request.id], self.replies[request.id] = request, [[] for _ in range(params.n)]
        self._place(request.id, replica=replica)
        return request.id

    def propose(self, tokens, most, _):
        """Stands in for the proposer, since the toy's replies never repeat. It is right four times in five."""
        choice = self.random.choice([0, 0, 0, 1, 2])
        request = Request("", tokens, SamplingParams(max_tokens=max(0, most)), frozenset(), {})
        return [token + self._chance(0.2) for token in expected_reply(request, choice, self.windows)]

    def abort(self):
        if self.homes:
            request_id = self.random.choice(list(self.homes))
            self.engines[self.homes.pop(request_id)].scheduler.abort(self._attempts[request_id])
            self.happened["aborts"] += 1
            del self.requests[request_id]

    def restart_manager(self):
        self.manager = CacheManager(self.manager.epoch + 1, "always")
        self.happened["manager restarts"] += 1

    def replace_replica(self, drain):
        """Its streams go on elsewhere: with their blocks after a drain, and from their tokens after a crash."""
        name = self.random.choice(list(self.engines))
        engine = self.engines.pop(name)
        engine.executor.interrupt = False
        self.add_replica()
        for request_id in [each for each, home in self.homes.items() if home == name]:
            if request_id not in self.homes:
                continue  # it has finished in the step that another one's move waited for
            self._move(request_id, name, engine) if drain else self._place(request_id)
            self.happened["resumes"] += not drain
        self._departed.update(vars(engine.scheduler.counters))
        self.draining[name] = engine
        self._later(self._bury, name, ticks=self.random.choice([3, 60]) if drain else 1)

    def hand_over(self):
        """A live replica hands a request off, as a prefill replica does. It may even get it back."""
        if self.homes:
            request_id = self.random.choice(list(self.homes))
            engine = self.engines[self.homes[request_id]]
            engine.executor.interrupt = False
            self._move(request_id, self.homes[request_id], engine)

    def _move(self, request_id, name, engine):
        attempt = self._attempts[request_id]
        for event in engine.catch_up(attempt):
            self._record(event)
        if request_id not in self.homes:
            return
        handoffs = engine.hand_off(attempt)
        self._place(request_id, handoffs)
        self.happened["migrations"] += bool(handoffs)
        # The ingress lets go of the blocks once the stream has gone on, and the holder does if that takes too long.
        self._later(engine.scheduler.abort, attempt, ticks=self.random.choice([2, 40, 80]))

    def _bury(self, name):
        del self.draining[name]
        self._later(lambda: self.manager.forget(name), ticks=20)  # after its last report

    def tick(self):
        self.now += 1
        while self._agenda and self._agenda[0][0] <= self.now:
            heapq.heappop(self._agenda)[2]()
        for engine in self.draining.values():
            engine.exchange()
        for name, engine in self.engines.items():
            engine.executor.interrupt = self._chance(self.faults / 4) and self.random.choice(["early", "late"])
            try:
                events = engine.step()
            except Interrupted:
                self.happened["rollbacks"] += 1
                continue
            for event in events or ():
                self._record(event)
            for event in events or ():  # as a prefill replica does, at a request's first token
                is_first = event.index == event.choice == 0 and event.request_id in self.homes
                if is_first and self.faults and self._chance(0.3):
                    self._move(event.request_id, name, engine)
            if events is None and self.now % 10 == 0:  # a replica's heartbeat
                engine.exchange(now=True)
            self._check_replica(engine.scheduler)
        self._check_manager()

    def finish(self, ticks=20_000):
        """Run until all is done, and check the replies and that no block is left in use."""
        deadline = self.now + ticks
        while self.homes:
            assert self.now < deadline, f"starved: {self.homes}"
            self.tick()
        self.faults = 0
        for _ in range(120):
            self.tick()
        for request_id, request in self.requests.items():
            for choice, reply in enumerate(self.replies[request_id]):
                assert reply == expected_reply(request, choice, self.windows), f"{request_id} was altered"
        assert self.manager.replicas.keys() == self.engines.keys()
        for record in self.manager.replicas.values():
            assert (
                not record.tables.handed_off
                and not record.tables.device.references
                and not record.tables.swap.references
            ), "blocks were leaked"
            slots = record.tables.slots
            assert not (slots.device.references or slots.swap.references or slots.coming), "slots were leaked"

    def totals(self):
        return sum(
            (Counter(vars(each.scheduler.counters)) for each in self.engines.values()), self.happened + self._departed
        )

    def _chance(self, probability):
        return self.random.random() < probability

    def _later(self, action, *arguments, ticks=None):
        delay = ticks or self.random.choice([0, 0, 1, 2, 15])
        heapq.heappush(self._agenda, (self.now + delay, next(self._numbers), lambda: action(*arguments)))

    def _place(self, request_id, handoffs=None, replica=None):
        request, name = self.requests[request_id], replica or self.random.choice(list(self.engines))
        replies = enumerate(self.replies[request_id])
        choices = {choice: list(reply) for choice, reply in replies if len(reply) < request.params.max_tokens}
        attempt = self._attempts[request_id] = f"{request_id}/{next(self._numbers)}"
        self.engines[name].scheduler.add(replace(request, id=attempt, choices=choices), handoffs=handoffs)
        self.homes[request_id] = name
        return name

    def _record(self, event):
        event.request_id = event.request_id.partition("/")[0]
        replies = self.replies[event.request_id]
        assert event.index == len(replies[event.choice]), "a token was lost or repeated"
        replies[event.choice] += event.token_ids
        if all(len(reply) == self.requests[event.request_id].params.max_tokens for reply in replies):
            del self.homes[event.request_id]

    def _send(self, report):
        answer = Future()

        def arrive():
            if self.paused:
                return self._later(arrive, ticks=1)
            grant = None if self._chance(self.faults / 8) else self.manager.handle(report)
            self._later(answer.set_result, None if self._chance(self.faults / 8) else grant)
            if self._chance(self.faults):  # a duplicate, long after
                self._later(self._replay, report, self.manager, ticks=5)

        self._later(arrive)
        return answer

    def _replay(self, report, manager):
        record = manager.replicas.get(report.replica)
        if record and (record.epoch, record.answered) >= (report.epoch, report.number):
            assert manager.handle(report) is None, "a stale report was taken"
            self.happened["stale reports"] += 1

    def _fetch(self, name, order):
        engine = (self.engines | self.draining)[name]

        def units_of(address, epoch, wanted):
            if epoch is None:
                return [self.tier[each.group, each.key] for each in wanted if (each.group, each.key) in self.tier]
            source = (self.engines | self.draining).get(address)
            return source.export_pinned(epoch, wanted) if source else []

        def read():
            units, first = [unit for each in order.reads for unit in units_of(*each)], order.reads[0]
            kind = "tier hits" if first.epoch is None else "handoffs" if first.units[0].key == NO_KEY else "transfers"
            whole = len(units) == sum(len(each.units) for each in order.reads) and not self._chance(self.faults)
            self.happened["failed fetches" if not whole else kind] += 1
            self.happened["fetches of state alone"] += whole and first.units[0].group == STATE
            received = engine.codec.to_blocks(units, order.start, order.end) if whole else None
            self._later(engine.scheduler.deliver, order, received)

        self._later(read)

    def _store(self, units):
        self.tier.update({(unit.group, unit.key): unit for unit in units})
        for name in list(self.tier)[:-60]:
            del self.tier[name]
        self.manager.tiers["node"] = Tier("tier", set(self.tier))

    def _check_replica(self, scheduler):
        used = {block for sequence in scheduler.running.values() for table in sequence.tables.groups for block in table}
        spare = scheduler.lease.spare
        assert len(set(spare)) == len(spare) and used.isdisjoint(spare), "a block is owned twice"
        slots = [slot for sequence in scheduler.running.values() for slot in sequence.state.held()]
        slots += scheduler.lease.slots.spare if self.hybrid else []
        assert len(set(slots)) == len(slots), "a slot is owned twice"

    def _check_manager(self):
        if self.tier is not None:
            self.manager.tiers.setdefault("node", Tier("tier", set(self.tier)))
        fetches = [pins for record in self.manager.replicas.values() for pins in record.transfers.values()]
        transfers = list(itertools.chain(*fetches))
        for record in self.manager.replicas.values():
            tables = record.tables
            owners = Counter(
                block for each in tables.tables.values() for table in each for block in table if block != HOLE
            )
            assert tables.leased.isdisjoint(owners), "a block is owned twice"
            owners.update(tables.leased)
            slots = Counter([*tables.slots.leased, *tables.slots.kept.values()])
            for pool, counts in ((tables.device, owners), (tables.slots.device, slots)):
                counts.update(number for pins in tables.pins.values() for its, number in pins if its is pool)
                counts.update(number for transfer in transfers if transfer.pool is pool for number in transfer.numbers)
                assert dict(counts) == pool.references, "the reference counts are wrong"


def live(world, chances, ticks=300):
    for _ in range(ticks):
        for action, chance in {world.submit: 0.08 * len(world.engines), world.abort: 0.01, **chances}.items():
            if world.random.random() < chance:
                action()
        world.tick()
    world.finish()
    return world.totals()


def calm(seed, **kind):
    return live(World(seed, **kind), {})


def stormy(seed, monkeypatch=None, **kind):
    world = World(seed, replicas=3, tier=seed % 2, faults=0.05, speculative_tokens=20 if monkeypatch else 0, **kind)
    if monkeypatch:
        monkeypatch.setattr(NgramProposer, "propose", world.propose)
    faults = [
        world.restart_manager,
        lambda: world.replace_replica(drain=True),
        lambda: world.replace_replica(drain=False),
    ]
    return live(world, dict.fromkeys(faults, 0.008) | {world.hand_over: 0.03})
