"""The pool of KV pages, the blocks that are made of them, and the prefix cache that finds a block by key."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

Block = tuple[int, ...]  # its pages. common/model/cache.py says how many a block of each cache part has.


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = self.free = size  # pages. Those of a cached block count as free while nobody holds it.
        self.cached: dict[bytes, Block] = {}
        self._key_of: dict[Block, bytes] = {}
        self._ref_counts: dict[Block, int] = {}
        self._num_evictions = [0] * size
        # A stack, so that the pool touches no more memory than the load needs.
        self._empty = list(reversed(range(size)))
        # Cached and unused; least recently used first.
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    @property
    def in_use(self) -> int:
        return self.size - self.free

    def pages_to_reuse(self, blocks: Iterable[Block]) -> int:
        """How many free pages it takes to hold these cached blocks."""
        return sum(len(block) for block in blocks if block in self._evictable)

    def reuse(self, block: Block) -> Block:
        """Holds a cached block."""
        if block in self._evictable:
            del self._evictable[block]
            self.free -= len(block)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def take(self, num_pages: int) -> Block:
        """Holds a new block. So many pages must be free."""
        while len(self._empty) < num_pages:
            self._evict(next(iter(self._evictable)))
        block = tuple([self._empty.pop() for _ in range(num_pages)])
        self._ref_counts[block] = 1
        self.free -= num_pages
        return block

    def cache(self, block: Block, key: bytes) -> bool:
        """Adds a full block to the prefix cache. False if that has a block with this key already.

        If nobody holds that one, this one replaces it, or it would be evicted before the blocks after it.
        """
        is_new = key not in self.cached
        self.discard(key)
        if key not in self.cached:
            self.cached[key], self._key_of[block], self._changes[key] = block, key, True
        return is_new

    def touch(self, key: bytes) -> None:
        """Marks a block as just used, if it is still cached."""
        if (block := self.cached.get(key, ())) in self._evictable:
            self._evictable.move_to_end(block)

    def discard(self, key: bytes) -> None:
        """Evicts a block now, if it is cached and nobody holds it."""
        if (block := self.cached.get(key, ())) in self._evictable:
            self._evict(block)

    def is_cached(self, block: Block) -> bool:
        return block in self._key_of

    def has_one_holder(self, block: Block) -> bool:
        return self._ref_counts[block] == 1

    def version(self, block: Block) -> int:
        """While that stays the same, so does a cached block's KV."""
        return self._num_evictions[block[0]]

    def release(self, blocks: Sequence[Block]) -> None:
        # In reverse, so that a sequence's last blocks are evicted first. They are useless without its first.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            self.free += len(block)
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty += block

    def take_changes(self) -> dict[bytes, bool]:
        """Each key that entered or left the cache since the last call, and whether it is cached now."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self, block: Block) -> None:
        del self._evictable[block]
        key = self._key_of.pop(block)
        del self.cached[key]
        self._num_evictions[block[0]] += 1
        self._changes[key] = False
        self._empty += block
