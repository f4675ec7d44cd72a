"""The interface through which a transfer reads and writes a rank's KV cache."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvbaton.common.model.cache import KvSlice, RankCache
from kvbaton.kvtransfer.plan import Slots


class KvMemory(Protocol):
    """Buffers are in the wire layout that transfer.proto describes.

    A copy has finished when its call ends, even if the call is cancelled. So no late write from a transfer
    can land in a block after it has been freed and reused.
    """

    held: RankCache  # this rank's layers and heads
    dtype: str
    piece_bytes: int  # the best size for one copy

    def pin(self, buffer: memoryview) -> None:
        """Prepares host memory that `read` will often fill, so that a device can copy straight into it."""

    async def read(self, slots: Slots, kv_slice: KvSlice, into: memoryview) -> None: ...

    async def write(self, slots: Slots, kv_slice: KvSlice, data: memoryview, dtype: str) -> None: ...


async def wait_for_writes(writes: Collection[asyncio.Future[Any]]) -> None:
    """For a caller that has been cancelled: waits until they have ended, whatever cancels it again."""
    while not all(write.done() for write in writes):
        with suppress(asyncio.CancelledError):
            await asyncio.wait(writes)


def by_token(wire: bytes | memoryview, kv_slice: KvSlice, tokens: int) -> NDArray[np.uint8]:
    """A view as [layer and (K, V), token, byte], in which tokens can be split off or joined."""
    layers, planes, *_ = kv_slice.shape(tokens)
    return np.frombuffer(wire, np.uint8).reshape(layers * planes, tokens, -1)
