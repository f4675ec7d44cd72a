"""The interface through which a transfer reads and writes a rank's KV cache."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.kvtransfer.plan import KvSlice, Slots


class KvMemory(Protocol):
    """Buffers are in the wire layout that transfer.proto describes.

    A copy has finished when its call ends, even if the call is cancelled. So no late write from a transfer
    can land in a block after it has been freed and reused.
    """

    kv_slice: KvSlice  # the layers and heads that this rank holds
    dtype: str
    head_size: int
    slots: int
    piece_bytes: int  # the best size for one copy

    def pin(self, buffer: memoryview) -> None:
        """Prepares host memory that `read` will often fill, so that a device can copy straight into it."""

    async def read(self, slots: Slots, kv_slice: KvSlice, into: memoryview) -> None: ...

    async def write(self, slots: Slots, kv_slice: KvSlice, data: memoryview, dtype: str) -> None: ...


def token_bytes(kv_slice: KvSlice, head_size: int, dtype: str) -> int:
    return 2 * len(kv_slice) * head_size * DTYPE_BYTES[dtype]


def by_token(wire: bytes | memoryview, kv_slice: KvSlice, tokens: int) -> NDArray[np.uint8]:
    """A view as [layer and (K, V), token, byte], in which tokens can be split off or joined."""
    return np.frombuffer(wire, np.uint8).reshape(2 * len(kv_slice.layers), tokens, -1)
