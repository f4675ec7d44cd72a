"""The NIXL transport, which is RDMA where the network has it. It has not run on such a network.

It works like shared memory: the source copies a piece into its staging memory, and gRPC says where. The
puller then reads it from there through NIXL. A peer is given only that memory, never the pool.
"""

import asyncio
import math
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.transfer_pb2 import NixlRegion

POLL_SECONDS = 0.001
IDLE_SECONDS = 30  # after which a peer is forgotten
# NIXL's progress thread sleeps until its network has an event, or for so long. With 0 it would spin.
PROGRESS_MICROSECONDS = 50_000


def require_nixl() -> None:
    if not find_spec("nixl"):
        raise KvbatonError("--kv-transport nixl needs NIXL: pip install 'kvbaton[nixl]'")


@dataclass
class _Remote:
    name: bytes
    usable_until: float = math.inf  # while it has no reads
    num_reads: int = 0


class NixlAgent:
    def __init__(self, only_loopback: bool, timeout: float) -> None:
        """It takes seconds. UCX listens on every interface unless `only_loopback`."""
        require_nixl()
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")  # or a connection would block the event loop
        if only_loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        try:
            import nixl

            # The class `nixl_agent` cannot set the progress thread's delay, so these are the ones under it.
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, PROGRESS_MICROSECONDS
            config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
            self._nixl, self._agent = nixl, nixl.nixlAgent(f"kvbaton-{secrets.token_hex(8)}", config)
            self._backends = [self._agent.createBackend("UCX", {})]
        except Exception as error:
            fix = "Check the UCX_ variables, or leave out --kv-transport."
            raise KvbatonError(f"NIXL cannot start: {error}. {fix}") from None
        self._timeout = timeout
        self._remotes: dict[bytes, _Remote] = {}  # by their metadata
        self._registered: list[memoryview] = []  # they must live as long as the agent
        self._free: list[memoryview] = []  # buffers to read into
        self._reads: set[asyncio.Task[memoryview]] = set()

    def expose(self, memory: memoryview) -> NixlRegion:
        """Call it once, before any read, because the metadata lists all that is registered by then."""
        self._register(memory)
        return NixlRegion(metadata=self._agent.getLocalMD(), address=_address_of(memory))

    @asynccontextmanager
    async def read(self, region: NixlRegion, offset: int, size: int) -> AsyncIterator[memoryview]:
        """Yields the bytes. Raises OSError if they do not arrive.

        NIXL cannot stop a read. So one that is given up keeps its buffer until it ends, and is no danger.
        """
        read = asyncio.create_task(self._read(region, offset, size))
        self._reads.add(read)
        try:
            async with asyncio.timeout(self._timeout):
                buffer = await asyncio.shield(read)
            yield buffer[:size]
        finally:
            read.add_done_callback(self._reuse_buffer)

    async def _read(self, region: NixlRegion, offset: int, size: int) -> memoryview:
        nixl, agent, clock = self._nixl, self._agent, asyncio.get_running_loop().time
        buffer, started = memoryview(b""), clock()
        try:
            with self._remote(region.metadata) as name:
                buffer = self._take_buffer(size)
                addresses = _address_of(buffer), region.address + offset
                ours, theirs = (nixl.nixlXferDList(nixl.DRAM_SEG, [(each, size, 0)]) for each in addresses)
                handle = agent.createXferReq(nixl.NIXL_READ, ours, theirs, name, b"", self._backends)
                try:
                    status = agent.postXferReq(handle, b"")
                    while status == nixl.NIXL_IN_PROG:
                        await asyncio.sleep(POLL_SECONDS if clock() - started < self._timeout else 1)
                        status = agent.getXferStatus(handle)
                finally:
                    agent.releaseXferReq(handle)
        except Exception as error:  # NIXL's errors have no base class of their own
            if buffer:  # UCX may go on for a moment with a read that has failed
                asyncio.get_running_loop().call_later(IDLE_SECONDS, self._free.append, buffer)
            raise ConnectionError(f"NIXL failed: {error}") from None
        return buffer

    @contextmanager
    def _remote(self, metadata: bytes) -> Iterator[bytes]:
        """Yields its name. One that has failed or fallen idle is forgotten, and loaded again if needed."""
        clock = asyncio.get_running_loop().time
        for key in [k for k, r in self._remotes.items() if not r.num_reads and r.usable_until < clock()]:
            self._agent.invalidateRemoteMD(self._remotes.pop(key).name)
        if metadata not in self._remotes:
            self._remotes[metadata] = _Remote(self._agent.loadRemoteMD(metadata))
        remote, usable_until = self._remotes[metadata], -math.inf
        remote.num_reads += 1
        try:
            yield remote.name
            usable_until = clock() + IDLE_SECONDS
        finally:
            remote.num_reads, remote.usable_until = remote.num_reads - 1, usable_until

    def _take_buffer(self, size: int) -> memoryview:
        for index, buffer in enumerate(self._free):
            if len(buffer) >= size:
                return self._free.pop(index)
        return self._register(memoryview(bytearray(1 << (size - 1).bit_length())))

    def _reuse_buffer(self, read: asyncio.Task[memoryview]) -> None:
        self._reads.remove(read)
        if not read.cancelled() and not read.exception():
            self._free.append(read.result())

    def _register(self, memory: memoryview) -> memoryview:
        regions = [(_address_of(memory), len(memory), 0, "")]
        self._agent.registerMem(self._nixl.nixlRegDList(self._nixl.DRAM_SEG, regions), self._backends)
        self._registered.append(memory)
        return memory


def _address_of(memory: memoryview) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)
