"""A stream's entries, which depend on its tokens alone and not on how or when the engine delivered them.

An entry is one token of one choice, and the choices take turns. So entry N is the same in every run that gives the
same tokens, and a checksum of the tokens up to it tells whether two runs did.
"""

import pickle
import time
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import NamedTuple
from uuid import uuid4

from kvferry.deployments.refusals import Refusal
from kvferry.engine.request import Request, TokenEvent

CHECKSUM_BYTES = 4  # an entry is its checksum, and then a pickle

_fields = attrgetter(*(field.name for field in fields(TokenEvent) if field.name != "request_id"))


class Position(NamedTuple):
    """A place between two entries."""

    number: int = 0  # of the entry before it, from 1
    checksum: int = 0  # of the prompts and the tokens up to it


START = Position()


class Ending(NamedTuple):
    """The last entry."""

    time: int
    refusal: Refusal | None  # if the stream failed


def checksum_of(entry: bytes) -> int:
    return int.from_bytes(entry[:CHECKSUM_BYTES])


def decode(entry: bytes, requests: Sequence[Request]) -> TokenEvent | Ending:
    content = pickle.loads(entry[CHECKSUM_BYTES:])
    return content if isinstance(content, Ending) else TokenEvent(requests[content[0]].id, *content[1:])


def has_ended(entries: Sequence[bytes]) -> bool:
    return bool(entries) and isinstance(pickle.loads(entries[-1][CHECKSUM_BYTES:]), Ending)


def ending(entries: Sequence[bytes], refusal: Refusal | None) -> bytes:
    checksum = zlib.crc32(b"failed" if refusal else b"ended", checksum_of(entries[-1]) if entries else 0)
    return checksum.to_bytes(CHECKSUM_BYTES) + pickle.dumps(Ending(int(time.time()), refusal))


class Sequencer:
    """Makes the entries that follow those given, from the events of one run."""

    def __init__(self, requests: Sequence[Request], entries: Sequence[bytes] = ()) -> None:
        """A run that goes on from entries has to be of `unfinished()`."""
        self._requests = requests
        self._numbers = {request.id: number for number, request in enumerate(requests)}
        self._tokens: dict[tuple[int, int], list[int]] = {
            (number, choice): [] for number, request in enumerate(requests) for choice in request.choices
        }
        for entry in entries:
            event = decode(entry, requests)
            assert isinstance(event, TokenEvent)
            key = self._numbers[event.request_id], event.choice
            self._tokens[key] += event.token_ids
            if event.finish_reason:
                del self._tokens[key]
        self._turns = deque(sorted(self._tokens, key=lambda key: (len(self._tokens[key]), key)))
        self._early: dict[tuple[int, int], deque[TokenEvent]] = {key: deque() for key in self._turns}
        self._checksum = checksum_of(entries[-1]) if entries else _checksum_of_prompts(requests)

    def unfinished(self) -> list[Request]:
        """They have new ids, since a replica may still hold the last run's requests."""
        choices: dict[int, dict[int, list[int]]] = {}
        for (number, choice), tokens in self._tokens.items():
            choices.setdefault(number, {})[choice] = tokens
        run = uuid4().hex
        self._numbers = {f"{run}-{number}": number for number in choices}
        return [
            replace(self._requests[number], id=id_, choices=choices[number]) for id_, number in self._numbers.items()
        ]

    def add(self, events: Sequence[TokenEvent]) -> list[bytes]:
        for event in events:
            self._early[self._numbers[event.request_id], event.choice].extend(_single_tokens(event))
        entries = []
        while self._turns and self._early[self._turns[0]]:
            key = self._turns.popleft()
            event = self._early[key].popleft()
            self._checksum = zlib.crc32(array("i", event.token_ids), self._checksum)
            entries.append(self._checksum.to_bytes(CHECKSUM_BYTES) + pickle.dumps((key[0], *_fields(event))))
            if not event.finish_reason:
                self._turns.append(key)
        return entries


def _checksum_of_prompts(requests: Sequence[Request]) -> int:
    checksum = 0
    for request in requests:
        checksum = zlib.crc32(array("i", request.prompt), checksum)
    return checksum


def _single_tokens(event: TokenEvent) -> Iterator[TokenEvent]:
    """The events that there would have been if each token had come alone."""
    if len(event.token_ids) <= 1:
        yield event
        return
    start = 0
    for number, (end, thinking_tokens) in enumerate(event.token_ends):
        own, is_last = slice(number, number + 1), number == len(event.token_ids) - 1
        single = TokenEvent(event.request_id, event.choice, event.index + number, event.token_ids[own])
        single.text, start = event.text[start : None if is_last else end], end
        single.logprobs, single.offsets = event.logprobs[own], event.offsets[own]
        single.cached_tokens, single.thinking_tokens = event.cached_tokens, thinking_tokens
        if number == 0:
            single.prompt_logprobs = event.prompt_logprobs
        if is_last:
            single.finish_reason, single.stop_reason = event.finish_reason, event.stop_reason
        for position in (*single.logprobs, *(single.prompt_logprobs or ())):
            for token in (position.token, *(token for token, _ in position.top)):
                single.spellings[token] = event.spellings[token]
        yield single
