"""Gives sequences their KV blocks, reusing those of the prefix cache, and takes back those that have passed.

It knows no kinds of layer. Each cache part says which positions it needs (common/model/cache.py).
states.py does the same work for recurrent state.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat, takewhile
from typing import NamedTuple, Protocol

from kvbaton.common.block_hash import block_keys, extend_hashes, resumable_blocks, reusable_blocks
from kvbaton.common.model.cache import STATES_HELD, CachePart, CacheSpec, Part
from kvbaton.engine.kv.block_pool import Block, BlockPool
from kvbaton.engine.kv.block_tables import NO_TABLES, BlockTables
from kvbaton.engine.kv.states import StateManager, StatePlan


class BlockOwner(Protocol):
    """The part of a sequence that the manager uses. Only the manager writes its tables."""

    tokens: list[int]
    num_computed: int
    tables: BlockTables
    block_hashes: list[bytes]

    @property
    def history_length(self) -> int: ...

    @property
    def shared_length(self) -> int: ...

    @property
    def cache_salt(self) -> str: ...

    @property
    def adapter_digest(self) -> str: ...

    @property
    def may_use_cache(self) -> bool: ...

    @property
    def awaits_hand_off(self) -> bool: ...


class _Wanted(NamedTuple):
    """The blocks of one part that are to be held, by number."""

    part: CachePart
    reused: dict[int, Block]
    new: Sequence[int]


class KvManager:
    def __init__(self, spec: CacheSpec, num_blocks: int, block_size: int, step_tokens: int) -> None:
        """The pool has room for `num_blocks` blocks of every part. A step has at most `step_tokens`."""
        self.spec, self.block_size, self._step_tokens = spec, block_size, step_tokens
        self._most_pages = cache(partial(spec.most_pages, block_size=block_size, step_tokens=step_tokens))
        self.pool = BlockPool(num_blocks * spec.pages_per_block)
        # It is told the keys of newly cached blocks, if a later request is likely to need them.
        self.on_cached: Callable[[Part, list[bytes]], None] | None = None
        self.states = None
        if state := spec.state:
            self.states = StateManager(state, self.pool, block_size, spec.pages_per_block)
            self.states.on_cached = lambda key: self.on_cached and self.on_cached(state, [key])
        self._pins: Counter[BlockOwner] = Counter()
        self._free_when_unpinned: set[BlockOwner] = set()
        self._long_prompts: set[BlockOwner] = set()  # those that get some of their blocks only on the way

    # Sizes

    @property
    def num_blocks(self) -> int:
        return self.pool.size // self.spec.pages_per_block

    @property
    def num_blocks_in_use(self) -> int:
        return -(-self.pool.in_use // self.spec.pages_per_block)

    def most_pages(self, sequence: BlockOwner) -> int:
        """The most that it holds at once while the tokens that it has now are computed."""
        return self._most_pages(len(sequence.tokens))

    def can_all_grow(self, num_sequences: int, pages_taken: int = 0) -> bool:
        """Whether so many sequences could each get their next block, after `pages_taken` have gone."""
        return self._spare_pages(num_sequences) >= pages_taken

    def _spare_pages(self, leaving_for: int) -> int:
        return self.pool.free - leaving_for * self.spec.pages_per_block

    # A sequence's blocks

    def num_cached(self, sequence: BlockOwner) -> int:
        """How many of its leading tokens need not be computed, thanks to the prefix cache."""
        return self._num_cached(sequence, self.spec)

    def allocate(self, sequence: BlockOwner) -> int | None:
        """Returns `num_cached`, or None if the pool is too full.

        A prompt that starts must be able to finish, since a hand-off's cannot be preempted. So it takes as
        many blocks as it will hold at once, and those that a long prompt releases go to no new sequence.
        """
        cached = self.num_cached(sequence)
        if not self._has_room(sequence, wanted := self._first_blocks(sequence, cached)):
            return None
        cached_kv = self._num_cached(sequence, self.spec.without_state) if self.states else cached
        sequence.tables = self._take(self._new_tables(sequence.block_hashes, cached), wanted)
        if self.states and (held := sequence.tables.state):
            length = len(sequence.tokens)
            self.states.begin(held, length, [length - 1, min(sequence.history_length, length - 1), cached_kv])
            if fork_position := self.resume_position(sequence.shared_length):
                self.states.keep_for_forks(held, fork_position, self._spare_pages(leaving_for=1))
        if any(self._last_block(sequence) not in each.new for each in wanted):
            self._long_prompts.add(sequence)
        return cached

    def can_allocate(self, sequence: BlockOwner) -> bool:
        return self._has_room(sequence, self._first_blocks(sequence, self.num_cached(sequence)))

    def grow(self, sequence: BlockOwner, num_tokens: int, leaving_for: int = 0) -> bool:
        """Gets it blocks for its tokens up to `num_tokens`. False if the pool is too full, or if it would
        then lack a next block for each of `leaving_for` other sequences."""
        numbers, tables = self._numbers(sequence.num_computed, num_tokens), sequence.tables
        wanted = [
            _Wanted(part, {}, new) for part in self.spec.parts if (new := tables.missing(part, numbers))
        ]
        if not wanted:
            return True
        if not self.can_all_grow(leaving_for, self._pages_for(wanted)):
            return False
        self._take(tables, wanted)
        return True

    def advance(self, sequence: BlockOwner, start: int, stop: int) -> None:
        """The KV of these tokens is now in place. Caches the blocks that they fill, and releases those that
        no later token needs. These stay in the prefix cache, for a prompt that shares only a beginning."""
        size, tables = self.block_size, sequence.tables
        if stop == len(sequence.tokens):
            self._long_prompts.discard(sequence)
        if (start - 1) // size == stop // size:  # as in most decode steps: no block has begun or ended
            return
        for part, has_from in zip(self.spec.parts, tables.starts, strict=True):
            if filled := range(max(start // size, -(-has_from // size)), stop // size):
                self._cache(sequence, part, filled)
            passed = range(self._first_kept(part, start), self._first_kept(part, stop))
            self.pool.release(tables.remove(part, passed))

    def plan_state(
        self, sequence: BlockOwner, new: range, num_drafted: int, leaving_for: int
    ) -> StatePlan | None:
        """For a chunk with these tokens, which are scheduled. Pass it to `finish_state` when that has run."""
        if not (self.states and (held := sequence.tables.state)):
            return None
        return self.states.plan(held, new, num_drafted, self._spare_pages(leaving_for))

    def finish_state(self, sequence: BlockOwner, plan: StatePlan) -> None:
        if self.states and (held := sequence.tables.state):
            self.states.finish(held, plan, self._hashes(sequence), sequence.num_computed)

    def free(self, sequence: BlockOwner) -> None:
        """At once, or else when its last pin is removed."""
        self._long_prompts.discard(sequence)
        if sequence in self._pins:
            self._free_when_unpinned.add(sequence)
        else:
            held = sequence.tables.state
            self.pool.release(sequence.tables.in_order(self.states.end(held) if self.states and held else {}))
            sequence.tables = NO_TABLES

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

    # Transfers. A list of `starts` has a position for each part: its first token that is moved.

    def hand_off_starts(self, sequence: BlockOwner) -> list[int]:
        """Of the KV that it will have when all its tokens are computed."""
        kept = (self._first_kept(part, len(sequence.tokens)) * self.block_size for part in self.spec.parts)
        return list(map(max, kept, sequence.tables.starts or repeat(0)))  # it may just have been preempted

    def hold_prefix(self, hashes: Sequence[bytes], leaving_for: int) -> tuple[BlockTables, int]:
        """For a peer: the blocks of the longest prefix that is cached, and its tokens. Release the blocks
        to the pool afterwards. It has none unless `leaving_for` sequences can still grow."""
        count = resumable_blocks(self.spec, hashes, self.pool.cached, self.block_size)
        wanted = [
            self._reusing(
                part, hashes, range(part.first_block(count * self.block_size, self.block_size), count)
            )
            for part in self.spec.parts
        ]
        if not self.can_all_grow(leaving_for, self._pages_for(wanted) + self.spec.state_pages):
            return NO_TABLES, 0
        return self._take(self._new_tables(hashes, count * self.block_size), wanted), count * self.block_size

    def reserve(self, sequence: BlockOwner, num_tokens: int) -> list[int] | None:
        """Gets it the blocks to receive its first `num_tokens`, and returns the starts of what it lacks.

        None if the pool is too full. Afterwards call `skip_to` if the KV has come, and `trim` in any case.
        """
        size, tables, wanted, starts = self.block_size, sequence.tables, [], []
        if self.states and tables.state and not self.states.can_receive(tables.state):
            return None
        position = self.resume_position(num_tokens) if num_tokens == len(sequence.tokens) else num_tokens
        for part in self.spec.parts:
            numbers = self._numbers(max(part.first_needed(position), sequence.num_computed), num_tokens)
            wanted.append(_Wanted(part, {}, tables.missing(part, numbers)))
            held = (tables.blocks[part.index].get(number, ()) for number in numbers)
            first_empty = numbers.start + len(list(takewhile(self.pool.is_cached, held)))
            starts.append(max(first_empty * size, sequence.num_computed))
        if self._pages_for(wanted) > self.pool.free:
            return None
        self._take(tables, wanted)
        return starts

    def skip_to(self, sequence: BlockOwner, starts: list[int], stop: int, leaving_for: int) -> None:
        """It has received KV from these starts to `stop`, and any state at `stop`.

        What lies before the starts must not be cached or handed off.
        """
        if self.states and (held := sequence.tables.state):
            self.states.received(held, self._hashes(sequence), stop, self._spare_pages(leaving_for))
        for index, start in enumerate(starts):
            if start > sequence.num_computed:
                sequence.tables.starts[index] = start

    def trim(self, sequence: BlockOwner) -> None:
        """Releases the blocks that it reserved far ahead, for KV that has not come."""
        for part in self.spec.parts:
            stop = self._held_at_once(sequence, part, sequence.num_computed).stop
            ahead = [number for number in sequence.tables.blocks[part.index] if number >= stop]
            self.pool.release(sequence.tables.remove(part, ahead))

    def resume_position(self, num_tokens: int) -> int:
        """Where a fork of these tokens, or the same prompt again, can leave the prefix cache."""
        return max(num_tokens - 1, 0) // self.block_size * self.block_size

    def _num_cached(self, sequence: BlockOwner, spec: CacheSpec) -> int:
        cached = self.pool.cached if sequence.may_use_cache else ()
        hashes, size = self._hashes(sequence), self.block_size
        return size * reusable_blocks(spec, hashes, cached, len(sequence.tokens), size)

    def _new_tables(self, hashes: Sequence[bytes], num_cached: int) -> BlockTables:
        tables = BlockTables(self.spec)
        tables.state = self.states.borrow(hashes, num_cached) if self.states else None
        return tables

    def _first_blocks(self, sequence: BlockOwner, cached: int) -> list[_Wanted]:
        """A hand-off fills what the end of the prompt needs, and each part reuses what it has of that."""
        size, length, wanted = self.block_size, len(sequence.tokens), []
        for part in self.spec.parts:
            if sequence.awaits_hand_off:
                numbers = self._numbers(self._first_kept(part, length) * size, length)
                reusable = self.resume_position(length) if sequence.may_use_cache else 0
            else:
                numbers, reusable = self._held_at_once(sequence, part, cached), cached
            wanted.append(self._reusing(part, sequence.block_hashes[: reusable // size], numbers))
        return wanted

    def _has_room(self, sequence: BlockOwner, wanted: list[_Wanted]) -> bool:
        """A window that moves on needs pages of its own, even if it begins in blocks that others hold."""
        last = self._last_block(sequence)
        unshared = [w if last in w.new else _Wanted(w.part, {}, [*w.reused, *w.new]) for w in wanted]
        spare = self.pool.free - self._pages_for(unshared) - STATES_HELD * self.spec.state_pages
        return spare >= 0 and spare >= sum(map(self._pages_set_aside, self._long_prompts))

    def _pages_set_aside(self, sequence: BlockOwner) -> int:
        """The free pages that a long prompt may yet need. Passing a block that others hold frees none."""
        pages = 0
        for part, held in zip(self.spec.parts, sequence.tables.blocks, strict=True):
            if self._last_block(sequence) not in held:
                most = part.most_blocks(len(sequence.tokens), self.block_size, self._step_tokens)
                pages += part.pages * max(most - sum(map(self.pool.has_one_holder, held.values())), 0)
        return pages

    def _last_block(self, sequence: BlockOwner) -> int:
        return (len(sequence.tokens) - 1) // self.block_size

    def _held_at_once(self, sequence: BlockOwner, part: CachePart, position: int) -> range:
        size, length = self.block_size, len(sequence.tokens)
        first = part.first_block(position, size)
        return range(
            first, min(first + part.most_blocks(length, size, self._step_tokens), -(-length // size))
        )

    def _first_kept(self, part: CachePart, num_computed: int) -> int:
        return part.first_block(self.resume_position(num_computed), self.block_size)

    def _numbers(self, start: int, stop: int) -> range:
        """Of the blocks that have these tokens."""
        return range(start // self.block_size, -(-stop // self.block_size))

    def _reusing(self, part: CachePart, hashes: Sequence[bytes], numbers: range) -> _Wanted:
        """Those blocks: the leading ones from the cache, as far as `hashes` go, and the rest new."""
        found = map(self.pool.cached.get, block_keys(part, hashes[numbers.start : numbers.stop]))
        reused = dict(enumerate(filter(None, takewhile(bool, found)), numbers.start))
        return _Wanted(part, reused, numbers[len(reused) :])

    def _pages_for(self, wanted: list[_Wanted]) -> int:
        return sum(
            part.pages * len(new) + self.pool.pages_to_reuse(reused.values()) for part, reused, new in wanted
        )

    def _take(self, tables: BlockTables, wanted: list[_Wanted]) -> BlockTables:
        for part, reused, _ in wanted:  # first, or a new block could evict them
            tables.add(part, {number: self.pool.reuse(block) for number, block in reused.items()})
        for part, _, new in wanted:
            tables.add(part, {number: self.pool.take(part.pages) for number in new})
        return tables

    def _cache(self, sequence: BlockOwner, part: CachePart, numbers: range) -> None:
        blocks, hashes = sequence.tables.blocks[part.index], self._hashes(sequence)
        keys = dict(zip(numbers, block_keys(part, hashes[numbers.start : numbers.stop]), strict=True))
        new = {number: key for number, key in keys.items() if self.pool.cache(blocks[number], key)}
        if len(new) < len(numbers) and not self.is_pinned(sequence):
            self._share(sequence.tables, part, keys)
        if self.on_cached:
            # The next request is likely to leave this one's tokens within their last window, if not later.
            first = part.first_block(part.first_needed(len(sequence.tokens)), self.block_size)
            self.on_cached(part, [key for number, key in new.items() if number >= first])

    def _share(self, tables: BlockTables, part: CachePart, keys: dict[int, bytes]) -> None:
        """Exchanges its blocks for the cached ones. Hand-offs that overlap each receive their common prefix,
        which the pool should hold, and attention read, only once."""
        own = tables.remove(part, keys)
        tables.add(part, {number: self.pool.reuse(self.pool.cached[key]) for number, key in keys.items()})
        self.pool.release(own)

    def _hashes(self, sequence: BlockOwner) -> list[bytes]:
        s = sequence
        return extend_hashes(s.block_hashes, s.tokens, self.block_size, s.cache_salt, s.adapter_digest)
