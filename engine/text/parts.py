"""What a reply is made of. A stream gives these in pieces, in the order in which the model wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """A tool call begins. It lasts until a part comes that is not `Arguments`, or the choice ends."""

    number: int  # within the choice
    id: str
    name: str
    custom: bool = False  # its `Arguments` are the tool's input as plain text


@dataclass(frozen=True, slots=True)
class Arguments:
    """Some of the JSON object of the call that started last."""

    number: int
    text: str


Part = Text | Reasoning | CallStart | Arguments


def joined(pieces: Iterable[Part]) -> list[Part]:
    """Neighbouring pieces of one kind as one part. The result doesn't depend on how a stream was cut."""
    parts: list[Part] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if isinstance(run[0], CallStart):
            parts += run
        else:
            parts.append(replace(run[0], text="".join(each.text for each in run if not isinstance(each, CallStart))))
    return parts
