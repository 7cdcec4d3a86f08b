"""What the ingress and the engine replicas say to each other."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvferry.engine.request import Request, TokenEvent


class Luggage(NamedTuple):
    """A request's KV, waiting at the replica that it left."""

    address: str
    request_id: str  # as that replica knew it
    tokens: dict[int, int]  # computed, by choice


class Submission(NamedTuple):
    channel: str  # where its events go
    request: Request
    cause: Literal["new", "migration", "handover", "resume"] = "new"
    luggage: Luggage | None = None
    waited: float = 0.0  # seconds since it arrived, or since its last token


class Opened(NamedTuple):
    """Comes before a request's events. Its prompt is cut to what the detokenizer needs."""

    request: Request


class Closed(NamedTuple):
    """The request was aborted."""

    request_id: str


class Moved(NamedTuple):
    """The request has stopped at this replica, and should go on at another."""

    request_id: str
    cause: Literal["new", "migration", "handover"]  # new: it was still waiting
    luggage: Luggage | None


Notice = Opened | TokenEvent | Closed | Moved


@dataclass(frozen=True)
class ReplicaStatus:
    name: str
    pool: str
    pid: int
    rank_pids: list[int]
    address: str  # of its dock. It holds a secret: keep it from clients
    running: int
    waiting: int
    seats: int  # max_num_seqs
    retiring: bool
    failure: str | None
    counters: dict[str, int]
    timings: dict[str, float]
    gpus: list[dict[str, Any]]  # of its host
