"""Shared memory between ranks on one host.

A segment is an anonymous file that a peer opens through /proc. Unlike a file in /dev/shm it has no
size cap of its own, only the same user can open it, and it vanishes with its processes however
they end.
"""

import mmap
import os
import secrets

from kvbaton.protos.v1.transfer_pb2 import Segment

_HEADER_BYTES = mmap.PAGESIZE  # holds the nonce


def _name(nonce: bytes) -> str:
    return f"kvbaton-{nonce[:4].hex()}"


class SharedSegment:
    def __init__(self, size: int) -> None:
        nonce = secrets.token_bytes(16)
        descriptor = os.memfd_create(_name(nonce))
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _HEADER_BYTES + size)
        mapping = memoryview(mmap.mmap(descriptor, 0))
        mapping[: len(nonce)] = nonce
        self.memory = mapping[_HEADER_BYTES:]
        self.description = Segment(pid=os.getpid(), descriptor=descriptor, nonce=nonce)

    def close(self) -> None:
        os.close(self.description.descriptor)


def map_segment(segment: Segment) -> memoryview | None:
    """Maps a peer's memory. None if the peer is on another host or its process is not visible in /proc.

    It is unmapped when the last view of it is dropped.
    """
    path = f"/proc/{segment.pid}/fd/{segment.descriptor}"
    try:
        # On another host that pid and descriptor may be anything, so check the link before opening it.
        if os.readlink(path) != f"/memfd:{_name(segment.nonce)} (deleted)":
            return None
        with open(path, "r+b") as file:
            mapping = memoryview(mmap.mmap(file.fileno(), 0))
    except OSError:
        return None
    return mapping[_HEADER_BYTES:] if mapping[: len(segment.nonce)] == segment.nonce else None
