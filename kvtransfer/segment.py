"""Shared memory between ranks on one host.

A segment is an anonymous file that a peer opens through /proc. Unlike a file in /dev/shm it has no
size cap of its own, only the same user can open it, and it vanishes with its processes however
they end.
"""

import asyncio
import mmap
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvbaton.protos.v1.transfer_pb2 import Segment

_HEADER = mmap.PAGESIZE  # holds the nonce


def _name(nonce: bytes) -> str:
    return f"kvbaton-{nonce[:4].hex()}"


class OwnSegment:
    def __init__(self, size: int) -> None:
        nonce = secrets.token_bytes(16)
        descriptor = os.memfd_create(_name(nonce))
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _HEADER + size)
        whole = memoryview(mmap.mmap(descriptor, 0))
        whole[: len(nonce)] = nonce
        self.memory = whole[_HEADER:]
        self.description = Segment(pid=os.getpid(), descriptor=descriptor, nonce=nonce)

    def close(self) -> None:
        os.close(self.description.descriptor)


def map_segment(segment: Segment) -> memoryview | None:
    """A peer's memory, or None if the peer is on another host or out of sight.

    It is unmapped when the last view of it is dropped.
    """
    path = f"/proc/{segment.pid}/fd/{segment.descriptor}"
    try:
        # On another host that pid and descriptor may be anything, so look before opening.
        if os.readlink(path) != f"/memfd:{_name(segment.nonce)} (deleted)":
            return None
        with open(path, "r+b") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0))
    except OSError:
        return None
    return whole[_HEADER:] if whole[: len(segment.nonce)] == segment.nonce else None


class Staging:
    """A segment lent out in equal trays."""

    def __init__(self, tray_bytes: int, trays: int) -> None:
        self.tray_bytes = tray_bytes
        self.segment = OwnSegment(tray_bytes * trays)
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()  # the last used is the warmest
        for tray in range(trays):
            self._free.put_nowait(tray * tray_bytes)

    @asynccontextmanager
    async def tray(self) -> AsyncIterator[int]:
        """Yields the tray's offset."""
        offset = await self._free.get()
        try:
            yield offset
        finally:
            self._free.put_nowait(offset)
