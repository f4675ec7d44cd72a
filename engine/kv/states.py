"""Gives sequences the blocks for their recurrent state, and decides where snapshots of it are cached.

A state cannot go back, and is too large to keep for every block of tokens. So a sequence has one block of its
own, which each chunk overwrites, and the prefix cache gets a copy only where a later request may resume:

- at the end of a prompt, for its forks and for a prompt that continues it;
- at the end of a chat's last message, since the template may begin the answer differently next time;
- where a prompt leaves cached KV that has no snapshot, such as after a system prompt that others share;
- sparsely along a long prompt;
- at the end of an answer. A stream takes a snapshot at each block, and keeps only the last two.

A snapshot is named by a block hash, so each of these is at the last block boundary before its place. It is
evicted about when that block's KV is, unless later requests pass it without using it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.common.block_hash import block_keys
from kvbaton.common.model.cache import StatePart
from kvbaton.engine.kv.block_pool import Block, BlockPool

# Between the sparse snapshots of a prompt lies at least so much KV, in states, and so many tokens.
SPARSE_STATES, SPARSE_TOKENS = 4, 256
# Tokens at a stream's end that the next request may lack, as after a stop string or a drain.
UNSURE_TOKENS = 8


@dataclass
class HeldState:
    """A sequence's state, or a lease's."""

    position: int  # the tokens that `current` has seen, once the steps in flight have ended
    own: Block = ()
    borrowed: Block = ()  # if it is set, it has the state in place of `own`. Nothing may write to it.
    answer_start: int = 0  # the tokens that the sequence had when it got its blocks
    wanted: frozenset[int] = frozenset()  # the positions of snapshots before that, besides the sparse ones
    snapshots: dict[int, bytes] = field(
        default_factory=dict
    )  # the keys of those that are to stay, by position
    latest: dict[int, bytes] = field(default_factory=dict)  # the same for the answer's last two
    fork_position: int = 0  # where its request's other choices resume, if it has any
    for_forks: Block = ()  # for the snapshot there. It is held, since they may have to wait for blocks.
    draft_position: int = 0  # as `position`, for a draft model's state in its own memory

    @property
    def current(self) -> Block:
        return self.borrowed or self.own

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self.own, self.borrowed, self.for_forks) if block]


class Save(NamedTuple):
    position: int  # the state is written after so many tokens
    block: Block


class StatePlan(NamedTuple):
    """What one chunk reads and writes. It holds any blocks but the sequence's own until it ends."""

    load: Block
    saves: list[Save]  # in order
    after_draft: Block = ()  # the block of the save after its draft, if it has one


def in_place(held: HeldState | None, save_at: int | None) -> StatePlan | None:
    """For a chunk that the scheduler does not know of. It uses only the sequence's own block."""
    return StatePlan(held.own, [Save(save_at, held.own)] if save_at else []) if held else None


class StateManager:
    def __init__(self, part: StatePart, pool: BlockPool, block_size: int, kv_pages: int) -> None:
        """`kv_pages` hold the KV of one block of tokens."""
        self.part, self._pool, self._size = part, pool, block_size
        blocks = max(SPARSE_STATES * part.pages // kv_pages, -(-SPARSE_TOKENS // block_size))
        self._sparse_interval = blocks * block_size
        self.on_cached: Callable[[bytes], None] = lambda key: None  # for each snapshot that is to stay

    def borrow(self, hashes: Sequence[bytes], position: int) -> HeldState:
        """Holds the snapshot at this position, which must be cached unless it is 0."""
        if not position:
            return HeldState(0)
        positions = [*range(self._sparse_interval, position, self._sparse_interval), position]
        keys = {each: self._key(hashes, each) for each in positions}
        return HeldState(
            position, borrowed=self._pool.reuse(self._pool.cached[keys[position]]), snapshots=keys
        )

    def begin(self, held: HeldState, num_tokens: int, places: Iterable[int]) -> None:
        """Gives a sequence its own block, for which there must be room. Others may resume at `places`."""
        held.own, held.answer_start = self._pool.take(self.part.pages), num_tokens
        held.wanted = frozenset(place - place % self._size for place in places)

    def keep_for_forks(self, held: HeldState, position: int, spare_pages: int) -> None:
        """Call after `begin`. Without a snapshot at this position, each fork would compute the prompt."""
        if position == held.position:
            held.fork_position, held.for_forks = position, self._pool.reuse(held.borrowed)
        elif position > held.position and spare_pages >= self.part.pages:
            held.fork_position, held.for_forks = position, self._pool.take(self.part.pages)

    def plan(self, held: HeldState, new: range, num_drafted: int, spare_pages: int) -> StatePlan:
        """For a chunk that ends with the `new` tokens. Its extra blocks take at most `spare_pages`.

        The sequence's own block gets the state before the draft. So if the step rejects part of that, the
        next chunk starts there again. If the step accepts it all, a second block saves that work.
        """
        load, held.borrowed, held.position = held.current, (), new.stop - num_drafted
        first = new.start + self._size - new.start % self._size
        positions = [p for p in range(first, new.stop + 1, self._size) if self._wants_snapshot(held, p)]
        room = max(spare_pages, 0) // self.part.pages
        saves = [Save(position, self._pool.take(self.part.pages)) for position in positions[::-1][:room]]
        after_draft = self._pool.take(self.part.pages) if num_drafted and len(saves) < room else ()
        if new.start < held.fork_position <= new.stop:
            saves.append(Save(held.fork_position, self._pool.reuse(held.for_forks)))
        saves += [Save(held.position, held.own), *([Save(new.stop, after_draft)] if after_draft else [])]
        return StatePlan(load, sorted(saves), after_draft)

    def finish(self, held: HeldState, plan: StatePlan, hashes: Sequence[bytes], num_valid: int) -> None:
        """The chunk has run. Its tokens after the first `num_valid` of the sequence were wrong guesses."""
        for position, block in plan.saves:
            if block == plan.after_draft and position == num_valid:
                held.borrowed, held.position = block, position
                continue
            if block not in (held.own, plan.after_draft) and position <= num_valid:
                self._cache(held, block, self._key(hashes, position), position)
            self._release(held, block)
        self._release(held, plan.load)

    def can_receive(self, held: HeldState) -> bool:
        """A transfer writes to the sequence's own block. It may fail, so that must not be in use yet."""
        return bool(held.borrowed) or not held.position

    def received(self, held: HeldState, hashes: Sequence[bytes], position: int, spare_pages: int) -> None:
        """Its own block now has the state at this position. If others can resume there, it is cached."""
        self._release(held, held.current)
        held.borrowed, held.position = (), position
        if position == held.fork_position:
            held.own, held.for_forks = held.for_forks, held.own
            held.borrowed = self._pool.reuse(held.for_forks)
        elif not position % self._size and position < held.answer_start and spare_pages >= self.part.pages:
            held.borrowed, held.own = held.own, self._pool.take(self.part.pages)
        if held.borrowed:
            self._cache(held, held.borrowed, self._key(hashes, position), position)

    def go_back(self, held: HeldState, position: int) -> None:
        """For a finished prompt's lease: turns to its snapshot at this position, if that is cached."""
        if not held.borrowed and (block := self._pool.cached.get(held.snapshots.get(position, b""))):
            held.borrowed, held.position = self._pool.reuse(block), position

    def end(self, held: HeldState) -> dict[int, Block]:
        """Holds its snapshots, and returns them by block number. Release them in order with its KV."""
        if held.latest and held.position >= max(held.latest) + UNSURE_TOKENS:
            self._keep_latest(held, 1)
        for key in filter(self._pool.cached.__contains__, held.latest.values()):
            self.on_cached(key)
        blocks = {
            p // self._size - 1: self._pool.cached.get(k) for p, k in (held.snapshots | held.latest).items()
        }
        return {number: self._pool.reuse(block) for number, block in blocks.items() if block}

    def _wants_snapshot(self, held: HeldState, position: int) -> bool:
        is_wanted = position > held.answer_start or position in held.wanted
        return position != held.fork_position and (is_wanted or not position % self._sparse_interval)

    def _keep_latest(self, held: HeldState, count: int) -> None:
        for position in sorted(held.latest)[:-count]:
            self._pool.discard(held.latest.pop(position))

    def _cache(self, held: HeldState, block: Block, key: bytes, position: int) -> None:
        is_new = self._pool.cache(block, key)
        if position <= held.answer_start or not position % self._sparse_interval:
            held.snapshots[position] = key
            if is_new:
                self.on_cached(key)
        elif is_new:
            held.latest[position] = key
            self._keep_latest(held, 2)
        for kept in held.snapshots.values():  # or they would grow old while their KV is in use
            self._pool.touch(kept)

    def _release(self, held: HeldState, block: Block) -> None:
        if block != held.own:
            self._pool.release([block])

    def _key(self, hashes: Sequence[bytes], position: int) -> bytes:
        (key,) = block_keys(self.part, [hashes[position // self._size - 1]])
        return key
