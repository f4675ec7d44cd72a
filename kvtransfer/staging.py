"""The one way in which KV leaves a rank's pool, for every transport and for the disk.

It is copied in large pieces, each with all its layers, into host buffers that are pinned once. The next piece
is copied while the caller sends the last.
"""

import asyncio
import mmap
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvbaton.common.model.cache import KvSlice
from kvbaton.kvtransfer.memory import KvMemory
from kvbaton.kvtransfer.plan import Slots


class Piece(NamedTuple):
    tokens: int
    data: memoryview  # in the wire layout
    offset: int | None  # in the staging memory; None if no buffer was free, and it has memory of its own


class Staging:
    def __init__(
        self,
        memory: KvMemory,
        buffer_bytes: int,
        num_buffers: int,
        host_memory: memoryview | None = None,
        erases: bool = False,
    ) -> None:
        """The buffers are in `host_memory`, if it is given. With `erases`, a free one holds only zeros."""
        self._memory, self._num_buffers, self._erases = memory, num_buffers, erases
        self._host = host_memory or memoryview(mmap.mmap(-1, buffer_bytes * num_buffers, mmap.MAP_PRIVATE))
        memory.pin(self._host)
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()  # LIFO reuses what is in the CPU cache
        for index in range(num_buffers):
            self._free.put_nowait(index * buffer_bytes)

    async def read(
        self, pieces: Iterable[Slots], kv_slice: KvSlice, needs_offset: bool = False
    ) -> AsyncGenerator[Piece]:
        """Each piece must fit a buffer, and is valid until the next is asked for. Use it with `aclosing`.

        Only a caller that `needs_offset` ever waits for a buffer, so a frozen peer holds up no other kind.
        """
        to_copy, copies = iter(pieces), deque[asyncio.Task[Piece]]()

        def start_next() -> None:
            copies.extend(
                asyncio.create_task(self._copy(slots, kv_slice, needs_offset)) for slots in islice(to_copy, 1)
            )

        try:
            start_next()
            while copies:
                piece = await copies[0]
                if 2 * self._free.qsize() >= self._num_buffers:  # else other callers need them more
                    start_next()
                yield piece
                self._release(copies.popleft().result())
                if not copies:
                    start_next()
        finally:
            for copy in copies:
                copy.cancel()
                copy.add_done_callback(self._release_unused)

    async def _copy(self, slots: Slots, kv_slice: KvSlice, needs_offset: bool) -> Piece:
        size = len(slots) * kv_slice.token_bytes(self._memory.dtype)
        offset = await self._free.get() if needs_offset or not self._free.empty() else None
        data = memoryview(bytearray(size)) if offset is None else self._host[offset : offset + size]
        piece = Piece(len(slots), data, offset)
        try:
            await self._memory.read(slots, kv_slice, data)
        except BaseException:
            self._release(piece)
            raise
        return piece

    def _release_unused(self, copy: asyncio.Task[Piece]) -> None:
        if not copy.cancelled() and not copy.exception():
            self._release(copy.result())

    def _release(self, piece: Piece) -> None:
        if piece.offset is not None:
            if self._erases:
                np.frombuffer(piece.data, np.uint8).fill(0)
            self._free.put_nowait(piece.offset)
