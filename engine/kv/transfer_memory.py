"""Adapts a back end's KV cache to kvtransfer's `KvMemory`.

A transfer works with bytes, and numbers layers and heads as in the whole model. The cache works with tensors,
and numbers them within this rank's shard.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache, PinningCache
from kvbaton.engine.kernels.torch_ops import saturate, torch_dtype
from kvbaton.kvtransfer.plan import KvSlice, Slots

# A CPU copies fastest what stays in its cache. A device pays for each copy with launches and a wait.
CPU_PIECE_BYTES, DEVICE_PIECE_BYTES = 4 << 20, 16 << 20


class KvCacheMemory:
    def __init__(
        self,
        cache: KvCache,
        kv_slice: KvSlice,
        dtype: str,
        head_size: int,
        slots: int,
        copy_executor: Executor | None = None,
        piece_bytes: int = CPU_PIECE_BYTES,
    ) -> None:
        """A device's copies may wait for a step, so they run in `copy_executor` and not on the event loop."""
        self._cache, self._copy_executor, self.piece_bytes = cache, copy_executor, piece_bytes
        self.kv_slice, self.dtype, self.head_size, self.slots = kv_slice, dtype, head_size, slots

    def pin(self, buffer: memoryview) -> None:
        if isinstance(self._cache, PinningCache):
            self._cache.pin(torch.frombuffer(buffer, dtype=torch.uint8))

    async def read(self, slots: Slots, kv_slice: KvSlice, into: memoryview) -> None:
        await self._copy(
            lambda: self._cache.read(
                slots, *self._local_ranges(kv_slice), self._as_tensor(into, self.dtype, kv_slice)
            )
        )

    async def write(self, slots: Slots, kv_slice: KvSlice, data: memoryview, dtype: str) -> None:
        tensor = saturate(self._as_tensor(data, dtype, kv_slice), torch_dtype(self.dtype))
        await self._copy(lambda: self._cache.write(slots, *self._local_ranges(kv_slice), tensor))

    async def _copy(self, copy: Callable[[], None]) -> None:
        if self._copy_executor is None:
            return copy()
        running = asyncio.get_running_loop().run_in_executor(self._copy_executor, copy)
        try:
            return await asyncio.shield(running)
        finally:
            while not running.done():
                with suppress(asyncio.CancelledError):  # the first cancellation is already propagating
                    await asyncio.wait([running])

    def _as_tensor(self, buffer: memoryview, dtype: str, kv_slice: KvSlice) -> Tensor:
        flat = torch.frombuffer(buffer, dtype=torch_dtype(dtype))
        return flat.view(len(kv_slice.layers), 2, -1, len(kv_slice.heads), self.head_size)

    def _local_ranges(self, kv_slice: KvSlice) -> tuple[range, range]:
        layer, head = self.kv_slice.layers.start, self.kv_slice.heads.start
        return (
            range(kv_slice.layers.start - layer, kv_slice.layers.stop - layer),
            range(kv_slice.heads.start - head, kv_slice.heads.stop - head),
        )
