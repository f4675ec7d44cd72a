"""Gives sequences their KV blocks, reusing those of the prefix cache."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import Protocol

from kvbaton.common.block_hash import extend_hashes, reusable_blocks
from kvbaton.engine.kv.block_pool import BlockPool


class BlockOwner(Protocol):
    """The part of a sequence that the manager uses. Only the manager writes its blocks."""

    tokens: list[int]
    blocks: list[int]
    block_hashes: list[bytes]

    @property
    def cache_salt(self) -> str: ...

    @property
    def adapter_digest(self) -> str: ...

    @property
    def may_use_cache(self) -> bool: ...


class KvManager:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool, self.block_size = BlockPool(num_blocks), block_size
        self._pins: Counter[BlockOwner] = Counter()
        self._free_when_unpinned: set[BlockOwner] = set()

    def num_cached(self, sequence: BlockOwner) -> int:
        """How many of its leading tokens the prefix cache has."""
        cached = self.pool.cached if sequence.may_use_cache else ()
        hashes, size = self._hashes(sequence), self.block_size
        return size * reusable_blocks(hashes, cached, len(sequence.tokens), size)

    def allocate(self, sequence: BlockOwner) -> int | None:
        """Returns how many tokens came from the prefix cache, or None if the pool is too full.

        It takes blocks for all the tokens at once, so that a prompt which starts can also finish.
        """
        new, reused = self._needs(sequence)
        if (blocks := self.pool.take(new, reused)) is None:
            return None
        sequence.blocks = blocks
        return len(reused) * self.block_size

    def can_allocate(self, sequence: BlockOwner) -> bool:
        return self.pool.can_take(*self._needs(sequence))

    def take_cached(self, hashes: Iterable[bytes], keep_free: int) -> list[int]:
        """The blocks of the leading hashes that are cached, for a peer. Release them to the pool afterwards.

        It is empty if that would leave fewer than `keep_free` blocks.
        """
        found = list(takewhile(self.pool.cached.__contains__, hashes))
        return (self.pool.take(0, found) or []) if self.pool.can_take(keep_free, found) else []

    def grow(self, sequence: BlockOwner, num_tokens: int) -> bool:
        """Makes its blocks hold `num_tokens`. False if the pool is too full."""
        if (missing := self.blocks_for(num_tokens) - len(sequence.blocks)) <= 0:
            return True
        blocks = self.pool.take(missing)
        sequence.blocks += blocks or []
        return blocks is not None

    def cache(self, sequence: BlockOwner, start: int, stop: int) -> None:
        """The KV of these tokens is now in place: adds the blocks that they fill to the prefix cache."""
        if filled := range(start // self.block_size, stop // self.block_size):
            hashes = self._hashes(sequence)
            for index in filled:
                self.pool.cache(sequence.blocks[index], hashes[index])

    def free(self, sequence: BlockOwner) -> None:
        """At once, or else when its last pin is removed."""
        if sequence in self._pins:
            self._free_when_unpinned.add(sequence)
        else:
            self.pool.release(sequence.blocks)
            sequence.blocks = []

    def pin(self, sequence: BlockOwner) -> None:
        """A step or a transfer pins the blocks that it uses, so that no other sequence gets them."""
        self._pins[sequence] += 1

    def unpin(self, sequence: BlockOwner) -> None:
        self._pins[sequence] -= 1
        if not self._pins[sequence]:
            del self._pins[sequence]
            if sequence in self._free_when_unpinned:
                self._free_when_unpinned.remove(sequence)
                self.free(sequence)

    def is_pinned(self, sequence: BlockOwner) -> bool:
        return sequence in self._pins

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _needs(self, sequence: BlockOwner) -> tuple[int, list[bytes]]:
        """How many empty blocks it needs, and the hashes of the cached blocks that it can reuse."""
        reused = self.num_cached(sequence) // self.block_size
        return self.blocks_for(len(sequence.tokens)) - reused, sequence.block_hashes[:reused]

    def _hashes(self, sequence: BlockOwner) -> list[bytes]:
        s = sequence
        return extend_hashes(s.block_hashes, s.tokens, self.block_size, s.cache_salt, s.adapter_digest)
