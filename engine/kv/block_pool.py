"""Who holds which KV block, and which blocks can be found again by their hash."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.cached: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._holders = [0] * size
        # Reused last in, first out, so that memory is touched only as the load requires.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._changes: dict[bytes, bool] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.free

    def take(self, new: int, reused: Sequence[bytes] = ()) -> list[int] | None:
        """The cached blocks `reused`, then `new` blank ones; or None, and nothing changes."""
        blocks = [self.cached[block_hash] for block_hash in reused]
        if new + sum(block in self._evictable for block in blocks) > self.free:
            return None
        for block in blocks:
            self._evictable.pop(block, None)
        blocks += [self._empty.pop() if self._empty else self._evict() for _ in range(new)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a full block reusable, unless another already holds the same tokens."""
        if block_hash not in self.cached:
            self.cached[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes[block_hash] = True

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a sequence's end is evicted before the start that it depends on.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def take_changes(self) -> dict[bytes, bool]:
        """Each hash that came or went since the last call, and whether it is cached now."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self.cached[block_hash]
        self._changes[block_hash] = False
        return block
