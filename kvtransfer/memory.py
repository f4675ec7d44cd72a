"""What a transfer needs of a rank's KV cache."""

from typing import Protocol

from kvbaton.common.model_config import DTYPE_BYTES
from kvbaton.kvtransfer.plan import KvSlice, Slots


class KvMemory(Protocol):
    """Buffers are in the wire layout. A copy is over when its call ends, even by cancellation, so a
    transfer leaves no write behind to land in a block's next use."""

    part: KvSlice
    dtype: str
    head_size: int
    slots: int

    async def read(self, slots: Slots, part: KvSlice, into: memoryview) -> None: ...

    async def write(self, slots: Slots, part: KvSlice, data: memoryview, dtype: str) -> None: ...


def token_bytes(part: KvSlice, head_size: int, dtype: str) -> int:
    return 2 * len(part) * head_size * DTYPE_BYTES[dtype]
