"""The responses that every ingress replica can look up, in one actor's memory. It doesn't look inside them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import ray
from ray.exceptions import ActorDiedError

from kvferry.cluster.manager_actor import ABANDONED_SECONDS, HEAD_NODE, NamedActor, end_when

# A lost response has yet to end, and no ingress is known to run it.
State = Literal["running", "lost", "ended", "cancelled", "deleted"]
Progress = tuple[int, int]  # how many entries a response's stream has, and their checksum

RECORD_BYTES = 500  # what a record costs beside its contents
LOST_SECONDS = 5.0  # after which a running response whose ingress has gone silent counts as lost
ANSWER_SECONDS = 60.0  # the first call waits for the actor to start


class Stored(NamedTuple):
    state: State
    response: bytes
    items: bytes  # the conversation that it replied to
    head: bytes = b""  # from which a background response can be generated again
    progress: Progress = (0, 0)  # against which that is checked

    @property
    def size(self) -> int:
        return RECORD_BYTES + len(self.response) + len(self.items) + len(self.head)

    @property
    def brief(self) -> "Stored":
        return self._replace(items=b"", head=b"")


class ResponseStore:
    """Past its budget, the least recently used go. A running response is never dropped to make room."""

    def __init__(self, budget: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._budget, self._seconds, self._clock = budget, seconds, clock
        self._records: OrderedDict[str, tuple[Stored, float]] = OrderedDict()  # with its last use, oldest first
        self._heard: dict[str, float] = {}  # of those that are running
        self.size = 0

    def put(self, name: str, stored: Stored) -> bool:
        """False if there is no room. A response that is over stays as it is."""
        self.expire()
        if self._state(name) not in (None, "running", "lost"):
            return True
        self._remove(name)
        if stored.size + sum(self._records[each][0].size for each in self._heard) > self._budget:
            return False
        while self.size + stored.size > self._budget:
            self._remove(next(each for each in self._records if each not in self._heard))
        self._records[name] = stored, self._clock()
        self.size += stored.size
        if stored.state == "running":
            self._heard[name] = self._clock()
        return True

    def get(self, name: str, whole: bool) -> Stored | None:
        self.expire()
        if self._state(name) in (None, "deleted"):
            return None
        stored = self._use(name)
        return stored if whole else stored.brief

    def delete(self, name: str) -> bool:
        """A background response leaves a mark, or else its ingress would store it again."""
        if (stored := self.get(name, whole=True)) is None:
            return False
        self._remove(name)
        if stored.head:
            self.put(name, Stored("deleted", b"", b""))
        return True

    def cancel(self, name: str) -> Stored | None:
        """Its ingress learns of it from `renew`."""
        self.expire()
        if self._state(name) in ("running", "lost"):
            self._stop(name, "cancelled")
        return self.get(name, whole=False)

    def renew(self, progress: dict[str, Progress]) -> dict[str, State | None]:
        """An ingress still runs these. Returns the state of those that are over, and None for unknown ones."""
        for name, made in progress.items():
            if self._state(name) in ("running", "lost"):
                stored = self._use(name)
                self._records[name] = (
                    stored._replace(state="running", progress=max(made, stored.progress)),
                    self._clock(),
                )
                self._heard[name] = self._clock()
        return {name: self._state(name) for name in progress if name not in self._heard}

    def finish(self, name: str, stored: Stored) -> Stored:
        """Returns what stands, since an end, a cancellation or a deletion may have come first."""
        return (self._records[name][0] if self.put(name, stored) else stored).brief

    def expire(self) -> None:
        now = self._clock()
        for name in [name for name, heard in self._heard.items() if now - heard > LOST_SECONDS]:
            self._stop(name, "lost")
        while self._records:
            name, (_, used) = next(iter(self._records.items()))
            if now - used <= self._seconds:
                break
            if name in self._heard:
                self._use(name)
            else:
                self._remove(name)

    def _state(self, name: str) -> State | None:
        return self._records[name][0].state if name in self._records else None

    def _remove(self, name: str) -> None:
        if name in self._records:
            self.size -= self._records.pop(name)[0].size
            self._heard.pop(name, None)

    def _use(self, name: str) -> Stored:
        stored, _ = self._records.pop(name)
        self._records[name] = stored, self._clock()
        return stored

    def _stop(self, name: str, state: State) -> None:
        self._heard.pop(name, None)
        self._records[name] = self._use(name)._replace(state=state), self._clock()


class ResponseStoreActor(ResponseStore):
    """Detached, so that it outlives every ingress. It ends itself once it has been empty for a while."""

    def __init__(self, budget: int, seconds: float) -> None:
        super().__init__(budget, seconds)
        self._occupied = time.monotonic()
        actor = ray.get_runtime_context().current_actor

        def is_abandoned() -> bool:
            actor.expire.remote()  # as a call, so that only one thread changes the records
            if self.size:
                self._occupied = time.monotonic()
            return time.monotonic() - self._occupied > ABANDONED_SECONDS

        end_when(is_abandoned)


class ResponseStoreClient:
    """The actor starts with the first call, so a server whose clients store nothing has none."""

    def __init__(self, application: str, budget: int, seconds: float) -> None:
        # What it holds has a version, and so has its name: an upgrade may meet the old actor.
        name = f"response-store-v2-{application}-{budget}-{seconds:g}"
        options: dict[str, Any] = {"resources": HEAD_NODE, "scheduling_strategy": "DEFAULT", "max_task_retries": 1}
        self._actor = NamedActor(ResponseStoreActor, name, (budget, seconds), **options)

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """`method` is one of `ResponseStore`'s. It raises a `RayError` or a `TimeoutError` if no answer comes."""
        async with asyncio.timeout(ANSWER_SECONDS):
            try:
                return await self._call(method, arguments)
            except ActorDiedError:  # it had ended itself, and this call starts another
                return await self._call(method, arguments)

    async def _call(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        # In a thread: creating the actor, and copying a long conversation into Ray, both block.
        return await asyncio.wrap_future(await asyncio.to_thread(self._actor.call, method, *arguments))
