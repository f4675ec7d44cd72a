"""Adapts a back end's KV cache to kvtransfer's `KvMemory`.

A transfer works with bytes, and numbers layers and heads as in a whole cache part. The cache works with
tensors, and numbers heads within this rank's shard and layers within a page.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.model.cache import KvSlice, RankCache
from kvbaton.engine.kernels.interface import KvCache, PinningCache
from kvbaton.engine.kernels.torch_ops import saturate, torch_dtype
from kvbaton.engine.step import Ints
from kvbaton.kvtransfer.memory import wait_for_writes
from kvbaton.kvtransfer.plan import Slots

# A CPU copies fastest what stays in its cache. A device pays for each copy with launches and a wait.
CPU_PIECE_BYTES, DEVICE_PIECE_BYTES = 4 << 20, 16 << 20

_CopyKv = Callable[[Ints, range, range, Tensor, int], None]  # `KvCache.read` or `write`
_CopyState = Callable[[Ints, range, Tensor], None]


class KvCacheMemory:
    def __init__(
        self,
        cache: KvCache,
        held: RankCache,
        dtype: str,
        copy_executor: Executor | None = None,
        piece_bytes: int = CPU_PIECE_BYTES,
    ) -> None:
        """A device's copies may wait for a step, so they run in `copy_executor` and not on the event loop."""
        self._cache, self._copy_executor, self.piece_bytes = cache, copy_executor, piece_bytes
        self.held, self.dtype = held, dtype

    def pin(self, buffer: memoryview) -> None:
        if isinstance(self._cache, PinningCache):
            self._cache.pin(torch.frombuffer(buffer, dtype=torch.uint8))

    async def read(self, slots: Slots, kv_slice: KvSlice, into: memoryview) -> None:
        wire = _as_tensor(into, self.dtype, kv_slice)
        await self._copy(self._cache.read, self._cache.read_state, slots, kv_slice, wire)

    async def write(self, slots: Slots, kv_slice: KvSlice, data: memoryview, dtype: str) -> None:
        wire = saturate(_as_tensor(data, dtype, kv_slice), torch_dtype(kv_slice.dtype(self.dtype)))
        await self._copy(self._cache.write, self._cache.write_state, slots, kv_slice, wire)

    async def _copy(
        self, copy_kv: _CopyKv, copy_state: _CopyState, slots: Slots, kv_slice: KvSlice, wire: Tensor
    ) -> None:
        def copy_each_page() -> None:
            first_head, done = self.held.slices[kv_slice.part].heads.start, 0
            heads = range(kv_slice.heads.start - first_head, kv_slice.heads.stop - first_head)
            for page, layers in self.held.by_page(kv_slice):
                part, done = wire[done : done + len(layers)], done + len(layers)
                if kv_slice.state_rows:
                    copy_state(self._state_slots(slots, page, heads), layers, part.flatten(1, 3))
                else:
                    table = self.held.spec.tables_of(self.held.spec.parts[kv_slice.part]).start
                    copy_kv(np.ascontiguousarray(slots[:, page]), layers, heads, part, table)

        if self._copy_executor is None:
            return copy_each_page()
        running = asyncio.get_running_loop().run_in_executor(self._copy_executor, copy_each_page)
        try:
            return await asyncio.shield(running)
        finally:
            await wait_for_writes([running])

    def _state_slots(self, slots: Slots, group: int, heads: range) -> Ints:
        """From a transfer's slots, each of which names a row of every head, to the cache's own."""
        layout = self._cache.shape.state
        assert layout
        pages, rows = slots // layout.head_rows, slots[:, :1] % layout.head_rows
        index, within = np.divmod(np.array(heads) * layout.head_rows + rows, layout.page_rows)
        page = np.take_along_axis(pages, group * layout.layer_pages + index, 1)
        return np.ravel(page * layout.page_rows + within).astype(np.int32)


def _as_tensor(buffer: memoryview, dtype: str, kv_slice: KvSlice) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch_dtype(kv_slice.dtype(dtype))).view(kv_slice.shape(-1))
