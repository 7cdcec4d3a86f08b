"""What an ingress and the journal say to each other. No message waits for an answer."""

from typing import NamedTuple


class Offer(NamedTuple):
    """The ingress is running this stream, which the journal may not know."""

    name: str
    head: bytes
    entries: list[bytes]
    background: bool  # it has to run even if nobody reads it


class Watch(NamedTuple):
    """The ingress wants this stream's entries, and to run it. It gets a `State` or `Missing`, unless it runs it."""

    name: str


class Append(NamedTuple):
    """From the ingress that runs the stream, and passed on to the others that watch it."""

    name: str
    after: bytes  # the entry before these, if there is one
    entries: list[bytes]


class Yielded(NamedTuple):
    """The answer to `Yield`. It follows the ingress's last `Append`."""

    name: str


class Leave(NamedTuple):
    """The stream has no reader left at this ingress."""

    name: str
    has_ended: bool


class Forget(NamedTuple):
    """The stream has been deleted. This is passed on to those that watch it."""

    name: str


class State(NamedTuple):
    """All of a stream. It replaces what the ingress had."""

    name: str
    head: bytes
    entries: list[bytes]
    runs: bool  # the ingress is to run it


class Missing(NamedTuple):
    """The journal doesn't have the stream, or has no more room for it."""

    name: str


class Yield(NamedTuple):
    """Another ingress has a newer reader of the stream, so this one is to stop running it."""

    name: str


class Adopt(NamedTuple):
    """Nobody runs this background stream."""

    name: str


FromIngress = Offer | Watch | Append | Yielded | Leave | Forget
FromJournal = State | Missing | Append | Yield | Adopt | Forget
