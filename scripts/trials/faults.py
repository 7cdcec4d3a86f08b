"""Finds a server's processes by their part in it, to kill or freeze them."""

import contextlib
import random
import threading
from collections.abc import Callable

import httpx
import psutil

from trials.client import Client, Json
from trials.servers import replica_pids, titled, watchdog_of

PAIRED = {"ingress": "Ingress", "tokenizer": "Tokenizer", "detokenizer": "Detokenizer"}
TITLES = {
    "cache manager": "ray::ManagerActor",
    "tier": "ray::TierActor",
    "journal": "ray::JournalActor",
    "response store": "ray::ResponseStoreActor",
    "controller": "ray::ServeController",
}
KINDS = ("engine", *PAIRED, "proxy", *TITLES)
OBSERVED = ("engine", "tokenizer", "detokenizer", "cache manager")  # from the ingress, so they can be silenced
SILENT_SECONDS = 8


def view(server: Client) -> Json | None:
    """None while the way to the ingress is broken."""
    with contextlib.suppress(httpx.HTTPError):
        return dict(server.http.get("/v1/cluster", timeout=5).raise_for_status().json())
    return None


def serving(server: Client) -> list[Json]:
    cluster = view(server)
    return [each for each in cluster["replicas"] if each["state"] == "serving"] if cluster else []


def processes(server: Client, kind: str) -> list[psutil.Process]:
    """The server must be a child of this process. Nothing else is ever returned."""
    root = psutil.Process()
    if kind == "engine":
        pids = [replica["pid"] for replica in serving(server)]
    elif kind == "rank":
        pids = [pid for replica in serving(server) for pid in replica["rank_pids"]]
    elif kind in PAIRED:
        pids = replica_pids(PAIRED[kind], root)
    elif kind in TITLES:
        pids = titled(TITLES[kind], root)
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_wanted = process.name() == "haproxy" if kind == "proxy" else process.pid in pids
            if is_wanted and process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                found.append(process)
    return found


def lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _silence(process: psutil.Process) -> None:
    """Freeze it with its watchdog for a while, as if their node had frozen and then thawed."""
    both = [watchdog_of(process), process]

    def thaw() -> None:
        for each in both:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()

    threading.Timer(SILENT_SECONDS, thaw).start()
    for each in both:
        each.suspend()


ACTIONS: dict[str, Callable[[psutil.Process], None]] = {
    "kill": psutil.Process.kill,
    "freeze": psutil.Process.suspend,
    "silence": _silence,
}


def strike(server: Client, action: str, kind: str, chance: random.Random) -> list[psutil.Process]:
    """Kill, freeze, silence or drain one of the kind. Returns those that were struck: none, if none is up just now."""
    with contextlib.suppress(IndexError, StopIteration, psutil.NoSuchProcess, httpx.HTTPError):
        if action == "drain":
            replica = chance.choice(serving(server))
            server.drain(replica)
            return [psutil.Process(replica["pid"])]
        found = processes(server, kind)
        # After a reload, an old HAProxy carries its streams on beside the new one.
        victims = found if kind == "proxy" else [chance.choice(found)]
        for victim in victims:
            ACTIONS[action](victim)
        return victims
    return []


def is_whole(server: Client) -> bool:
    """Whether two ingresses answer, and each sees two of every kind of replica."""
    ingresses = set()
    for _ in range(8):
        cluster = view(server)
        if not cluster or [each["state"] for each in cluster["replicas"]] != ["serving"] * 2:
            return False
        if not len(cluster["tokenizers"]) == len(cluster["detokenizers"]) == 2:
            return False
        ingresses.add(cluster["ingress"]["pid"])
    return len(ingresses) == 2 and server.is_healthy()
