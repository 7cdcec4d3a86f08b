"""Keeps the garbage collector from stalling steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

FROZEN_AT_START = 1000  # objects at most, by the interpreter itself
YOUNG_OBJECTS = 50_000  # more than a step makes and frees, so that its events start no collection


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Within it, collections are rare, and skip all that existed before: torch alone takes a tenth of a second."""
    young, *older = gc.get_threshold()
    if gc.get_freeze_count() > FROZEN_AT_START:  # it is somebody else's to undo
        yield
        return
    gc.freeze()
    gc.set_threshold(young and max(young, YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        gc.unfreeze()
