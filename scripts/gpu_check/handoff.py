"""Joins engines of one process under one cache manager, so that they can hand requests to each other."""

from collections.abc import Mapping
from dataclasses import replace

from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.cache.messages import Fetch
from kvferry.engine.core import Engine, local_link
from kvferry.kernels.portable import read_unit


def join(engines: Mapping[str, Engine]) -> list[bytes]:
    """Returns a list that collects every unit that then travels between them."""
    manager, travelled = CacheManager(transfers="never"), list[bytes]()
    for name, engine in engines.items():

        def fetch(order: Fetch, target: Engine = engine) -> None:
            sent = []
            for address, epoch, wanted in order.reads:
                assert epoch is not None
                sent += [unit.to_bytes() for unit in engines[address].export_pinned(epoch, wanted)]
            travelled.extend(sent)
            units = [read_unit(raw, target.codec.identity) for raw in sent]
            target.scheduler.deliver(order, target.codec.to_blocks(units, order.start, order.end))

        lease = engine.scheduler.lease
        lease.replica, lease.home = name, lease.home._replace(address=name)
        lease.lose_touch()
        engine.link = replace(local_link(manager), fetch=fetch)
    return travelled
