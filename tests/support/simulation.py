"""Real engines and a real cache manager, with a toy model, on a network that a seed controls.

The toy's KV for a token is a hash of everything up to it, and its next token depends on all the KV that it can see.
So a block that is read unwritten, or after someone else has written it, changes a reply.
"""

import heapq
import itertools
import random
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.cache.lease import Lease
from kvferry.engine.cache.manager import CacheManager, Tier
from kvferry.engine.cache.messages import Home
from kvferry.engine.core import Engine, Link
from kvferry.engine.execution.executor import Executor
from kvferry.engine.plan import Outcome, Sample
from kvferry.engine.request import Request
from kvferry.engine.sampling.params import SamplingParams
from kvferry.engine.scheduler import Scheduler
from kvferry.engine.shipping import Shipping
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

    def __init__(self, layout):
        self.layout = layout
        self.blocks = np.zeros((layout.num_blocks, 2, layout.block_size), np.int32)
        self.swap = np.zeros((layout.num_swap_blocks, 2, layout.block_size), np.int32)
        self.interrupt = False

    def call(self, method, blocks):
        assert method == "export"
        return [self.blocks[blocks][:, None, :, :, None, None].view(np.uint8)]

    def run(self, plan):
        for kind, source, target, data in plan.copies:
            origin = self.swap if kind == "swap_in" else self.blocks
            contents = data.view(np.int32).reshape(2, -1) if kind == "import" else origin[source]
            (self.swap if kind == "swap_out" else self.blocks)[target] = contents
        seen, row = {}, 0
        for chunk in plan.chunks:
            groups = [self._attend(chunk, group, table) for group, table in enumerate(chunk.tables)]
            seen |= dict(enumerate(map(sum, zip(*groups, strict=True)), row))
            row += len(chunk.token_ids)
        if self.interrupt:
            self.interrupt = False
            raise Interrupted
        return Outcome([Sample(next_token(seen[pick.row], pick.choice), None) for pick in plan.picks], [])

    def close(self):
        pass

    def _attend(self, chunk, group, table):
        layout, end = self.layout, chunk.start + len(chunk.token_ids)
        first = layout.oldest_seen(group, chunk.start)
        places, offsets = np.divmod(np.arange(first, end), layout.block_size)
        blocks, old = np.array(table)[places], chunk.start - first
        assert (blocks != HOLE).all(), "a block inside the window was given back"
        keys, groups = self.blocks[blocks[:old], :, offsets[:old]].T
        assert keys.all() and (groups == group).all(), "a slot was read before it was written"
        new = list(itertools.accumulate(chunk.token_ids, chain, initial=int(keys[-1]) if old else 0))[1:]
        self.blocks[blocks[old:], 0, offsets[old:]], self.blocks[blocks[old:], 1, offsets[old:]] = new, group
        sums = [0, *itertools.accumulate([*keys.tolist(), *new])]
        return [sums[at + 1 - first] - sums[layout.oldest_seen(group, at) - first] for at in range(chunk.start, end)]


class World:
    """Time is counted in ticks. In one, each replica takes a step."""

    def __init__(self, seed, replicas=1, tier=False, faults=0.0, speculative_tokens=0):
        self.random = random.Random(seed)
        self.windows = self.random.choice([(None,), (None,), (24, None), (40,), (17, 17, None)])
        self.faults, self.now, self.speculative_tokens = faults, 0, speculative_tokens
        self.manager = CacheManager(0, "always")
        self.paused = False
        self.tier = {} if tier else None
        self.engines = {}
        self.requests, self.replies, self.homes = {}, {}, {}  # homes: the unfinished requests' replicas
        self.happened = Counter()
        self._departed = Counter()
        self._agenda, self._numbers = [], itertools.count()
        self._stems = [[self.random.randrange(50) for _ in range(150)] for _ in range(3)]
        for _ in range(replicas):
            self.add_replica()

    def add_replica(self):
        choose, name = self.random.choice, f"replica-{next(self._numbers)}"
        layout = CacheLayout(choose([16, 32]), self.windows, 0, choose([0, 6, 60]), choose([7, 32, 100]))
        layout = replace(layout, num_blocks=layout.peak_blocks(LONGEST) + choose([0, 3, 30]))
        model, lease = ToyModel(layout), Lease(name, layout, Home(name, "node", 128))
        shipping = Shipping(model, layout, KVShape(1, layout.block_size, 1, 1, torch.float32), [range(1)], IDENTITY)
        link = Link(self._send, lambda order: self._fetch(name, order), lambda units: self._later(self._store, units))
        scheduler = Scheduler(lease, choose([2, 5, 64]), IDENTITY, self.speculative_tokens)
        self.engines[name] = Engine(scheduler, model, link, shipping, LONGEST)

    def submit(self, length=None, max_tokens=None, n=None):
        length = length or self.random.choice([1, 16, 32, self.random.randrange(1, 140)])
        stem = self.random.choice(self._stems)[: self.random.choice([0, 40, length, length])][:length]
        prompt = stem + [self.random.randrange(50) for _ in range(length - len(stem))]
        params = SamplingParams(
            n=n or self.random.choice([1, 1, 1, 3]), max_tokens=max_tokens or self.random.randrange(1, 60)
        )
        request = Request(f"request-{next(self._numbers)}", prompt, params, frozenset(), {})
        self.requests[request.id], self.replies[request.id] = request, [[] for _ in range(params.n)]
        self._place(request.id)
        return request.id

    def guess(self, tokens, most, _):
        """Stands in for the lookup, since the toy's replies never repeat. It is right four times in five."""
        choice = self.random.choice([0, 0, 0, 1, 2])
        request = Request("", tokens, SamplingParams(max_tokens=max(0, most)), frozenset(), {})
        return [token + self._chance(0.2) for token in expected_reply(request, choice, self.windows)]

    def abort(self):
        if self.homes:
            request_id = self.random.choice(list(self.homes))
            self.engines[self.homes.pop(request_id)].scheduler.abort(request_id)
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
            luggage = engine.move_out(request_id) if drain else {}
            target = self.engines[self._place(request_id)]
            for sequence in target.scheduler.sequences(request_id):
                if sequence.choice in luggage:
                    tokens, units = luggage[sequence.choice]
                    sequence.fetching = True
                    parcel = None if self._chance(self.faults) else target.shipping.parcel(units, 0, tokens)
                    self._later(target.scheduler.deliver, sequence.id, parcel)
            self.happened["migrations" if luggage else "resumes"] += 1
        self._departed.update(vars(engine.scheduler.counters))
        self._later(lambda: self.manager.forget(name), ticks=20)  # after its last report

    def tick(self):
        self.now += 1
        while self._agenda and self._agenda[0][0] <= self.now:
            heapq.heappop(self._agenda)[2]()
        for engine in self.engines.values():
            engine.executor.interrupt = self._chance(self.faults / 4)
            try:
                events = engine.step()
            except Interrupted:
                self.happened["rollbacks"] += 1
                continue
            for event in events or ():
                self._record(event)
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
        for _ in range(100):
            self.tick()
        for request_id, request in self.requests.items():
            for choice, reply in enumerate(self.replies[request_id]):
                assert reply == expected_reply(request, choice, self.windows), f"{request_id} was altered"
        assert self.manager.members.keys() == self.engines.keys()
        for member in self.manager.members.values():
            assert not member.tables.device.references and not member.tables.swap.references, "blocks were leaked"

    def totals(self):
        return sum(
            (Counter(vars(each.scheduler.counters)) for each in self.engines.values()), self.happened + self._departed
        )

    def _chance(self, probability):
        return self.random.random() < probability

    def _later(self, action, *arguments, ticks=None):
        delay = ticks or self.random.choice([0, 0, 1, 2, 15])
        heapq.heappush(self._agenda, (self.now + delay, next(self._numbers), lambda: action(*arguments)))

    def _place(self, request_id):
        request, name = self.requests[request_id], self.random.choice(list(self.engines))
        replies = enumerate(self.replies[request_id])
        choices = {choice: list(reply) for choice, reply in replies if len(reply) < request.params.max_tokens}
        self.engines[name].scheduler.add(replace(request, choices=choices))
        self.homes[request_id] = name
        return name

    def _record(self, event):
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
        member = manager.members.get(report.replica)
        if member and (member.epoch, member.answered) >= (report.epoch, report.number):
            assert manager.handle(report) is None, "a stale report was taken"
            self.happened["stale reports"] += 1

    def _fetch(self, name, order):
        engine = self.engines[name]

        def read():
            if order.epoch is None:
                units = [self.tier[each.group, each.key] for each in order.units if (each.group, each.key) in self.tier]
            else:
                units = (
                    self.engines[order.address].lend(order.epoch, order.units) if order.address in self.engines else []
                )
            whole = len(units) == len(order.units) and not self._chance(self.faults)
            self.happened["failed fetches" if not whole else "tier hits" if order.epoch is None else "loans"] += 1
            parcel = engine.shipping.parcel(units, order.start, order.end) if whole else None
            self._later(engine.scheduler.deliver, order.sequence, parcel)

        self._later(read)

    def _store(self, units):
        self.tier.update({(unit.group, unit.key): unit for unit in units})
        for name in list(self.tier)[:-60]:
            del self.tier[name]
        self.manager.tiers["node"] = Tier("tier", set(self.tier))

    def _check_replica(self, scheduler):
        used = {block for sequence in scheduler.running.values() for table in sequence.tables for block in table}
        spare = scheduler.lease.spare
        assert len(set(spare)) == len(spare) and used.isdisjoint(spare), "a block is owned twice"

    def _check_manager(self):
        if self.tier is not None:
            self.manager.tiers.setdefault("node", Tier("tier", set(self.tier)))
        loans = [loan for member in self.manager.members.values() for loan in member.loans.values()]
        for member in self.manager.members.values():
            tables = member.tables
            owners = Counter(
                block for each in tables.tables.values() for table in each for block in table if block != HOLE
            )
            assert tables.leased.isdisjoint(owners), "a block is owned twice"
            owners.update(tables.leased)
            owners.update(block for pins in tables.pins.values() for pool, block in pins if pool is tables.device)
            owners.update(block for loan in loans if loan.source is tables for block in loan.blocks)
            assert dict(owners) == tables.device.references, "the reference counts are wrong"
