"""The pool of KV blocks: their reference counts, and the prefix cache that finds a block by its hash."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.cached: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._ref_counts = [0] * size
        self.num_evictions = [0] * size  # of each block. While that stays the same, so does its cached KV.
        # A stack, so that the pool touches no more memory than the load needs.
        self._empty = list(reversed(range(size)))
        # Cached and unused; least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.free

    def can_take(self, new: int, reused: Sequence[bytes] = ()) -> bool:
        return new + sum(self.cached[block_hash] in self._evictable for block_hash in reused) <= self.free

    def take(self, new: int, reused: Sequence[bytes] = ()) -> list[int] | None:
        """The cached blocks with the hashes `reused`, then `new` empty ones. None if too few are free."""
        if not self.can_take(new, reused):
            return None
        blocks = [self.cached[block_hash] for block_hash in reused]
        for block in blocks:
            self._evictable.pop(block, None)
        blocks += [self._empty.pop() if self._empty else self._evict() for _ in range(new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache, unless another block there has the same hash."""
        if block_hash not in self.cached:
            self.cached[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes[block_hash] = True

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a sequence's last blocks are evicted first. They are useless without its first.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def take_changes(self) -> dict[bytes, bool]:
        """Each hash that entered or left the cache since the last call, and whether it is cached now."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self.cached[block_hash]
        self.num_evictions[block] += 1
        self._changes[block_hash] = False
        return block
