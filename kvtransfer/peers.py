"""Caches each peer's gRPC channel, TCP connections and shared memory mapping until they fall idle."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvbaton.common import rpc
from kvbaton.kvtransfer.segment import map_segment
from kvbaton.kvtransfer.tcp import Connection
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, Segment

IDLE_SECONDS = 30


class Peer:
    def __init__(self, address: str, dialer: rpc.Dialer) -> None:
        self.channel, self.metadata = dialer.channel(address), dialer.metadata
        self.ref_count = 0
        self.idle_connections: list[Connection] = []
        self._tcp_secret, self._tcp_refused = b"", False
        self.idle_timer: asyncio.TimerHandle | None = None
        self._mapped: tuple[bytes, memoryview | None] = (b"", None)

    async def acquire_connection(self, endpoint: KvEndpoint, io_timeout: float) -> Connection | None:
        """An idle or a new TCP connection, or None if TCP cannot be used with this peer.

        After a complete pull, the caller appends the connection to `idle_connections`.
        """
        if endpoint.tcp_secret != self._tcp_secret:  # a restarted peer has a new one
            self.close_idle_connections()
            self._tcp_secret, self._tcp_refused = endpoint.tcp_secret, False
        if self.idle_connections or self._tcp_refused or not endpoint.tcp_port:
            return self.idle_connections.pop() if self.idle_connections else None
        try:
            host = endpoint.address.rpartition(":")[0].strip("[]")
            return await Connection.open(host, endpoint.tcp_port, endpoint.tcp_secret, io_timeout)
        except OSError:  # a firewall or a port mapping lets only its gRPC through
            self._tcp_refused = True
            return None

    def close_idle_connections(self) -> None:
        while self.idle_connections:
            self.idle_connections.pop().close()

    def shared_memory(self, segment: Segment) -> memoryview | None:
        if segment.nonce != self._mapped[0]:  # a restarted peer has a new one
            self._mapped = (segment.nonce, map_segment(segment))
        return self._mapped[1]


class Peers:
    """A dead peer needs no special handling: it is dropped once idle, and its address may be used again."""

    def __init__(self, dialer: rpc.Dialer) -> None:
        self._dialer = dialer
        self._peers: dict[str, Peer] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Peer]:
        peer = self._peers.get(address) or self._peers.setdefault(address, Peer(address, self._dialer))
        if peer.idle_timer:
            peer.idle_timer.cancel()
        peer.ref_count += 1
        try:
            yield peer
        finally:
            peer.ref_count -= 1
            if not peer.ref_count:
                peer.idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._remove, address)

    def _remove(self, address: str) -> None:
        self._peers[address].close_idle_connections()
        closing = asyncio.create_task(self._peers.pop(address).channel.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
