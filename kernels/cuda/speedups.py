"""The speed-ups that a back end has on. One that fails is turned off."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import torch

from kvferry.kernels.registry import GRAPHS, INVARIANT, Option
from kvferry.kernels.selftest.process import one_line

if TYPE_CHECKING:
    from kvferry.kernels.cuda.fused.library import Library

logger = logging.getLogger(__name__)


@cache
def kernels() -> "type[Library]":
    """Loads Triton, which may be missing or broken."""
    from kvferry.kernels.cuda.fused.library import Library

    return Library


class SpeedUps:
    def __init__(self, names: Iterable[str] = (), strict: bool = False) -> None:
        self.names, self._strict = set(names), strict

    def __contains__(self, option: Option) -> bool:
        return option.name in self.names

    @contextlib.contextmanager
    def or_without(self, option: Option) -> Iterator[None]:
        """A kernel that fails to compile or launch has written nothing, so the plain way can take over."""
        try:
            yield
        except Exception as error:
            # Graphs hold memory of their own, and change no bits. The plain kernels need no less, and do change them.
            is_graph = option.name.endswith(GRAPHS.name)
            needed = isinstance(error, torch.OutOfMemoryError) or INVARIANT in self
            if self._strict or (needed and not is_graph):
                raise
            self.names.discard(option.name)
            logger.warning("The speed-up '%s' has failed: %s. Going on without it.", option.name, one_line(repr(error)))
