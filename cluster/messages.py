"""What the ingress and the engine replicas say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.engine.cache.messages import Handoff
from kvferry.engine.request import Request, TokenEvent


class Phase(Enum):
    """Why a request comes to a replica."""

    NEW = auto()  # it has not run yet
    HANDED_OVER = auto()  # a prefill replica has computed its prompt
    MIGRATING = auto()  # its replica is leaving
    RESUMING = auto()  # its replica has failed


class Submission(NamedTuple):
    channel: str  # where its events go
    request: Request
    phase: Phase
    handoffs: dict[int, Handoff]  # by choice
    waited: float  # seconds since it arrived, or since its last token


class Opened(NamedTuple):
    """Comes before a request's events. Its prompt is cut to what the detokenizer needs."""

    request: Request


class Closed(NamedTuple):
    """The request was aborted."""

    request_id: str


class Moved(NamedTuple):
    """The request has stopped at this replica, and should go on at another."""

    request_id: str
    phase: Phase
    handoffs: dict[int, Handoff]


Notice = Opened | TokenEvent | Closed | Moved


# The calls of `kv_transfer/rpc.py`. Their fields travel as JSON.


class GetStatus(NamedTuple):
    """The answer is a `ReplicaStatus`."""


class Retire(NamedTuple):
    """Take no more requests, and fail the next health check."""


class Abort(NamedTuple):
    targets: list[tuple[str, int | None]]  # a request's id, and a choice or None for all


class Move(NamedTuple):
    request_ids: list[str]
    only_waiting: bool


class ReadUnits(NamedTuple):
    epoch: int | None  # in which the blocks were pinned
    units: list[tuple[int, str, int, int, int]]  # each a `Wanted`, with its key in hex


class DiscardUnits(NamedTuple):
    """A tier's copies of these are damaged."""

    names: list[tuple[int, str]]


@dataclass(frozen=True)
class ReplicaStatus:
    name: str
    pool: str
    pid: int
    rank_pids: list[int]
    address: str  # of its RPC server. It holds a secret: keep it from clients
    running: int
    waiting: int
    adapters: Sequence[str] = field(default=(), kw_only=True)  # the digests of the LoRA adapters that it has read
    max_num_seqs: int
    retiring: bool
    failure: str | None
    counters: dict[str, int]
    timings: dict[str, float]
    gpus: list[dict[str, Any]]  # of its host
    contact: Contact | None = None  # of its watchdog
