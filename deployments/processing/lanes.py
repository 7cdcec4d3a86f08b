"""The tokenizer's threads. Requests of like size share some, so that a large one keeps no small one waiting."""

import asyncio
import bisect
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvferry.deployments.processing.request import InferenceRequest

T = TypeVar("T")

SIZES = (16 << 10, 1 << 20)  # in characters, the most of each lane but the last
THREADS = (4, 4, 1)  # the last lane has one, since tokenizing takes about a hundred times a text's size in memory
TEXT_SIZE = 200  # the characters that take as long as beginning a text does


class Lanes:
    def __init__(self) -> None:
        self._plain = [ThreadPoolExecutor(count) for count in THREADS]
        self._constrained = [ThreadPoolExecutor(count) for count in THREADS]  # a grammar may cost a second

    async def run(self, work: Callable[[InferenceRequest], T], request: InferenceRequest) -> T:
        lanes = self._constrained if request.is_constrained else self._plain
        lane = lanes[bisect.bisect_left(SIZES, _size(request))]
        return await asyncio.get_running_loop().run_in_executor(lane, work, request)


def _size(request: InferenceRequest) -> int:
    """Pickling is the quickest way to measure all that a conversation holds."""
    messages = request.conversation.messages if request.conversation else ()
    texts = len(request.prompts) + len(messages) + 2 * len(request.params.bad_words)
    return len(pickle.dumps(request.prompts)) + sum(map(len, request.params.bad_words)) + TEXT_SIZE * texts
