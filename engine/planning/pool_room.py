"""How many sequences a KV pool can run, when each also needs room there for any recurrent state."""

import math
from typing import Any, NamedTuple, Self

from kvbaton.common.model.cache import STATES_HELD, CacheSpec
from kvbaton.engine.planning.sizing import EngineSizes


class PoolRoom(NamedTuple):
    blocks: int
    block_size: int
    state_blocks: float  # the room that one state takes; 0 if the model has none

    @classmethod
    def of(cls, cache: CacheSpec, sizes: EngineSizes) -> Self:
        return cls(sizes.num_blocks, sizes.block_size, sizes.state_pages / cache.pages_per_block)

    @classmethod
    def from_status(cls, cache: CacheSpec, group: dict[str, Any]) -> Self:
        state_blocks = group["state_pages"] / cache.pages_per_block
        return cls(group["kv_blocks_total"], group["block_size"], state_blocks)

    @property
    def tokens(self) -> int:
        """Whose KV would fill it."""
        return self.blocks * self.block_size

    @property
    def most_sequences(self) -> int:
        return math.floor(self.sequences(self.block_size))

    def sequences(self, kv_tokens: float) -> float:
        """With the KV of so many tokens each. The last one starts only if it also has room for a snapshot."""
        blocks = self.blocks - (STATES_HELD - 1) * self.state_blocks
        return blocks / (kv_tokens / self.block_size + self.state_blocks)

    def __str__(self) -> str:
        if not self.state_blocks:
            return f"KV for {self.tokens:,} tokens"
        state_tokens = math.ceil(self.state_blocks * self.block_size)
        return (
            f"KV for {self.tokens:,} tokens, less {state_tokens:,} for each sequence's recurrent state, "
            f"so at most {self.most_sequences:,} can run"
        )
