"""Caches each peer's gRPC channel, TCP connections and shared memory mapping until they fall idle."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from kvbaton.common import rpc
from kvbaton.common.service import log
from kvbaton.kvtransfer.segment import map_segment
from kvbaton.kvtransfer.tcp import Connection
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, Segment

IDLE_SECONDS = 30
RECONNECT_SECONDS = 2


class Peer:
    def __init__(self, address: str, dialer: rpc.Dialer) -> None:
        self.channel, self.metadata = dialer.channel(address), dialer.metadata
        self.ref_count = 0
        self.idle_connections: list[Connection] = []
        self.idle_timer: asyncio.TimerHandle | None = None
        self._tcp_secret = b""
        self._reconnecting: asyncio.Task[None] | None = None  # while TCP cannot be used
        self._mapped: tuple[bytes, memoryview | None] = (b"", None)

    async def acquire_connection(self, endpoint: KvEndpoint, io_timeout: float) -> Connection | None:
        """An idle or a new TCP connection, or None if TCP cannot be used with this peer at present.

        After a complete pull, the caller appends the connection to `idle_connections`.
        """
        if endpoint.tcp_secret != self._tcp_secret:  # a restarted peer has a new one
            self.close_idle_connections()
            self._tcp_secret = endpoint.tcp_secret
        if self.idle_connections or self._reconnecting or not endpoint.tcp_port:
            return self.idle_connections.pop() if self.idle_connections else None
        host = endpoint.address.rpartition(":")[0].strip("[]")
        connect = partial(Connection.open, host, endpoint.tcp_port, endpoint.tcp_secret, io_timeout)
        try:
            return await connect()
        except OSError as error:  # a passing fault, or a firewall that lets only its gRPC through
            if self._reconnecting is None:
                port = endpoint.tcp_port
                log.warning(
                    "KV comes from %s by gRPC until TCP port %d answers: %r", endpoint.address, port, error
                )
                self._reconnecting = asyncio.create_task(self._reconnect(endpoint.address, connect))
            return None

    async def _reconnect(self, address: str, connect: Callable[[], Awaitable[Connection]]) -> None:
        """In the background, so that no pull waits for a connection that may time out again."""
        while self._reconnecting:
            await asyncio.sleep(RECONNECT_SECONDS)
            with suppress(OSError):
                self.idle_connections.append(await connect())
                self._reconnecting = None
        log.info("KV comes from %s by TCP again", address)

    def close_idle_connections(self) -> None:
        if self._reconnecting:
            self._reconnecting.cancel()
            self._reconnecting = None
        while self.idle_connections:
            self.idle_connections.pop().close()

    def shared_memory(self, segment: Segment) -> memoryview | None:
        # A restarted peer has a new nonce. A failure may pass, and costs little to repeat.
        if segment.nonce != self._mapped[0] or self._mapped[1] is None:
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
