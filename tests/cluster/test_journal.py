"""The journal's budget, time limit and secret."""

import asyncio
import pickle
import random
from types import SimpleNamespace

from kvferry.cluster.journal.messages import Append, Forget, Leave, Missing, Offer, State, Watch, Yield, Yielded
from kvferry.cluster.journal.records import ENTRY_BYTES, RECORD_BYTES, Journal, last_entry
from kvferry.cluster.journal.server import JournalServer


class Ingress:
    def __init__(self, journal):
        self.got = []
        self.send = self.got.append
        journal.ingresses.append(self)


def offer(name, size, background=False):
    return Offer(name, b"h" * (size - RECORD_BYTES), [], background)


def held(journal, names):
    asker = Ingress(journal)
    for name in names:
        journal.handle(asker, Watch(name))
    return "".join(each.name for each in asker.got if isinstance(each, State))


def test_only_streams_that_nobody_reads_or_runs_make_room_or_expire():
    clock = SimpleNamespace(now=0)
    journal = Journal(5000, 10, lambda: clock.now)
    ingress = Ingress(journal)
    for name in "rgabcd":
        journal.handle(ingress, offer(name, 1000, background=name == "g"))
        if name != "r":
            journal.handle(ingress, Leave(name, has_ended=False))
        clock.now += 1
    journal.handle(ingress, offer("e", 5001))
    assert ingress.got == [Missing("e")] and journal.size == 5000
    clock.now = 13.5
    journal.sweep()
    assert held(journal, "rgabcde") == "rgcd"


def test_a_stream_changes_hands_only_after_the_last_append():
    journal = Journal(5000, 10)
    first, second = Ingress(journal), Ingress(journal)
    journal.handle(first, Offer("a", b"h", [b"1"], False))
    journal.handle(second, Watch("a"))
    journal.handle(second, Append("a", b"1", [b"early"]))
    journal.handle(first, Append("a", b"1", [b"2"]))
    journal.handle(first, Yielded("a"))
    journal.handle(first, Append("a", b"2", [b"late"]))
    journal.handle(second, Append("a", b"1", [b"stale"]))
    state = State("a", b"h", [b"1", b"2"], True)
    assert first.got == [Yield("a")]
    assert second.got == [State("a", b"h", [b"1"], False), Append("a", b"1", [b"2"]), state, state]


def test_the_size_is_exact_and_within_the_budget_whatever_is_done():
    chance, clock = random.Random(0), SimpleNamespace(now=0)
    journal = Journal(3000, 10, lambda: clock.now)
    ingresses, records = [Ingress(journal) for _ in range(3)], journal._records
    for _ in range(5000):
        name, ingress = chance.choice("abcde"), chance.choice(ingresses)
        entries = [b"e" * chance.randrange(100)] * chance.randrange(3)
        append = Append(name, last_entry(records[name].entries if name in records else []), entries)
        messages = [Offer(name, b"h", entries, chance.random() < 0.2), Watch(name), Yielded(name), Forget(name)]
        journal.handle(ingress, chance.choice([*messages, *[append, Leave(name, chance.random() < 0.5)] * 3]))
        if chance.random() < 0.05:
            journal.disconnect(ingress)
            ingresses[ingresses.index(ingress)] = Ingress(journal)
        clock.now += chance.random()
        journal.sweep()
        sizes = [len(entry) + ENTRY_BYTES for record in records.values() for entry in record.entries]
        assert journal.size == sum(sizes) + len(records) * (RECORD_BYTES + 1) <= 3000
        assert all(each.runner in (each.watchers or [None]) for each in records.values())


def test_the_journal_reads_nothing_without_its_secret():
    async def size_after(is_right):
        server = JournalServer(5000, 10)
        host, port, secret = await server.open("127.0.0.1")
        reader, writer = await asyncio.open_connection(host, port)
        frame = pickle.dumps([offer("a", 1000)])
        writer.write((secret if is_right else bytes(len(secret))) + len(frame).to_bytes(8) + frame)
        writer.write_eof()
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()
        server._server.close()
        return server.journal.size

    assert [asyncio.run(size_after(each)) for each in (True, False)] == [1000, 0]


def test_an_ingress_that_watches_twice_is_not_set_back_by_a_second_state():
    journal = Journal(5000, 10)
    dead, heir = Ingress(journal), Ingress(journal)
    journal.handle(dead, Offer("a", b"h", [b"1"], True))
    journal.disconnect(dead)
    for _ in range(2):  # to adopt it, and for a client
        journal.handle(heir, Watch("a"))
    assert heir.got == [State("a", b"h", [b"1"], True)]
