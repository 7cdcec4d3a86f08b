"""Reference counts and the prefix index of one set of blocks."""

from collections import OrderedDict

Name = tuple[int, bytes]  # layer group, prefix key
Contents = tuple[int, list[bytes]]  # layer group, and the key of each 16 tokens; the last names the block


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.references: dict[int, int] = {}
        self.index: dict[Name, int] = {}
        self.evicted: list[tuple[int, Contents]] = []  # for the owner to take
        self._contents: dict[int, Contents] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, next to be evicted first
        self._free: list[int] = []
        self._untouched = 0  # blocks from here on have never been used, so their memory isn't resident

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - len(self.references)

    def restore(self, references: dict[int, int]) -> None:
        """Start a new pool with these blocks in use."""
        self.references = references
        self._untouched = max(references, default=-1) + 1
        self._free = [block for block in reversed(range(self._untouched)) if block not in references]

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block = self._evict(last=False)
        self.references[block] = 1
        return block

    def retain(self, block: int) -> int:
        self._idle.pop(block, None)
        self.references[block] = self.references.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        assert block in self.references, "a block was released more often than it was retained"
        self.references[block] -= 1
        if self.references[block] == 0:
            del self.references[block]
            if block in self._contents:
                self._idle[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, group: int, keys: list[bytes]) -> None:
        """Enter a full block in the index, unless its twin is there and in use.

        An idle twin gives way: it is older than this block's neighbours, and its eviction would cut their prefix.
        """
        twin = self.index.get((group, keys[-1]))
        if twin is not None and twin in self._idle and block not in self._contents:
            del self._idle[twin], self._contents[twin], self.index[group, keys[-1]]
            self._free.append(twin)
        if (group, keys[-1]) not in self.index and block not in self._contents:
            self.index[group, keys[-1]], self._contents[block] = block, (group, keys)

    def evict_newest(self, count: int) -> None:
        self._free += [self._evict(last=True) for _ in range(min(count, self.cached))]

    def _evict(self, last: bool) -> int:
        block, _ = self._idle.popitem(last)
        group, keys = contents = self._contents.pop(block)
        del self.index[group, keys[-1]]
        self.evicted.append((block, contents))
        return block
