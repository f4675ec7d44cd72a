"""A back end's cache, as the transfer service sees it: in the model's coordinates, and as bytes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache, saturate
from kvbaton.kvtransfer.plan import KvSlice, Slots


class CacheMemory:
    def __init__(
        self,
        cache: KvCache,
        part: KvSlice,
        dtype: str,
        head_size: int,
        slots: int,
        copier: Executor | None = None,
    ) -> None:
        """A device's copies go to `copier`: they may wait behind a step, which the event loop must not."""
        self._cache, self._copier = cache, copier
        self.part, self.dtype, self.head_size, self.slots = part, dtype, head_size, slots

    async def read(self, slots: Slots, part: KvSlice, into: memoryview) -> None:
        await self._copy(
            lambda: self._cache.read(slots, *self._local(part), self._wire(into, self.dtype, part))
        )

    async def write(self, slots: Slots, part: KvSlice, data: memoryview, dtype: str) -> None:
        wire = saturate(self._wire(data, dtype, part), getattr(torch, self.dtype))
        await self._copy(lambda: self._cache.write(slots, *self._local(part), wire))

    async def _copy(self, copy: Callable[[], None]) -> None:
        if self._copier is None:
            return copy()
        running = asyncio.get_running_loop().run_in_executor(self._copier, copy)
        try:
            return await asyncio.shield(running)
        finally:
            while not running.done():
                with suppress(asyncio.CancelledError):  # the first is on its way already
                    await asyncio.wait([running])

    def _wire(self, buffer: memoryview, dtype: str, part: KvSlice) -> Tensor:
        flat = torch.frombuffer(buffer, dtype=getattr(torch, dtype))
        return flat.view(len(part.layers), 2, -1, len(part.heads), self.head_size)

    def _local(self, part: KvSlice) -> tuple[range, range]:
        layer, head = self.part.layers.start, self.part.heads.start
        return (
            range(part.layers.start - layer, part.layers.stop - layer),
            range(part.heads.start - head, part.heads.stop - head),
        )
