"""The blocks that one sequence, or one lease, holds of each cache part."""

from collections.abc import Iterable, Mapping
from operator import itemgetter

import numpy as np

from kvbaton.common.model.cache import CachePart, CacheSpec
from kvbaton.engine.kv.block_pool import Block
from kvbaton.engine.kv.states import HeldState
from kvbaton.engine.step import Ints


class BlockTables:
    """A block's number is its place in the sequence: block 0 has the first `block_size` tokens."""

    def __init__(self, spec: CacheSpec) -> None:
        self._spec = spec
        self.blocks: list[dict[int, Block]] = [{} for _ in spec.parts]  # for each part, by number
        # For each part: the tokens before this one may lack KV, because a transfer skipped them.
        self.starts = [0] * len(spec.parts)
        # [tables, block number]: the same blocks as a step reads them. Where there is none, it has page 0.
        self.pages: Ints = np.zeros((spec.pages_per_block, 0), np.int32)
        self.state: HeldState | None = None  # if the model has recurrent layers

    @property
    def num_pages(self) -> int:
        kv = sum(part.pages * len(self.blocks[part.index]) for part in self._spec.parts)
        return kv + sum(map(len, self._state_blocks))

    @property
    def _state_blocks(self) -> list[Block]:
        return self.state.blocks if self.state else []

    def pages_of(self, part: CachePart) -> Ints:
        return self.pages[self._spec.tables_of(part)]

    def missing(self, part: CachePart, numbers: range) -> list[int]:
        held = self.blocks[part.index]
        return [number for number in numbers if number not in held]

    def add(self, part: CachePart, blocks: dict[int, Block]) -> None:
        if not blocks:
            return
        self.blocks[part.index] |= blocks
        if (more := max(blocks) + 1 - self.pages.shape[1]) > 0:
            self.pages = np.concatenate([self.pages, np.zeros((len(self.pages), more), np.int32)], 1)
        self.pages_of(part)[:, list(blocks)] = np.transpose(list(blocks.values()))

    def remove(self, part: CachePart, numbers: Iterable[int]) -> list[Block]:
        """Returns those of the blocks that it held."""
        held = self.blocks[part.index]
        if numbers := [number for number in numbers if number in held]:
            self.pages_of(part)[:, numbers] = 0
        return list(map(held.pop, numbers))

    def in_order(self, *snapshots: Mapping[int, Block]) -> list[Block]:
        """All its blocks, and any snapshots, by their place in the sequence."""
        pairs = (pair for held in (*self.blocks, *snapshots) for pair in held.items())
        return [block for _, block in sorted(pairs, key=itemgetter(0))] + self._state_blocks


NO_TABLES = BlockTables(CacheSpec(()))  # of a sequence that has no blocks
