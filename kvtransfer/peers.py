"""One connection and one mapping for each peer, kept while it is in use and a little longer."""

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
        self.users = 0
        self.idle: list[Connection] = []
        self._ticket, self._tcp_refused = b"", False
        self.expiry: asyncio.TimerHandle | None = None
        self._mapped: tuple[bytes, memoryview | None] = (b"", None)

    async def borrow(self, holder: KvEndpoint, silence: float) -> Connection | None:
        """A plain TCP connection, to be appended to `idle` after a whole pull; None if there can be none."""
        if holder.ticket != self._ticket:  # a restarted peer has a new one
            self.hang_up()
            self._ticket, self._tcp_refused = holder.ticket, False
        if self.idle or self._tcp_refused or not holder.tcp_port:
            return self.idle.pop() if self.idle else None
        try:
            host = holder.address.rpartition(":")[0].strip("[]")
            return await Connection.open(host, holder.tcp_port, holder.ticket, silence)
        except OSError:  # a firewall or a port mapping lets only its gRPC through
            self._tcp_refused = True
            return None

    def hang_up(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def shared_memory(self, segment: Segment) -> memoryview | None:
        if segment.nonce != self._mapped[0]:  # a restarted peer has a new one
            self._mapped = (segment.nonce, map_segment(segment))
        return self._mapped[1]


class Peers:
    """A dead peer's connection and memory go when it has been idle; its address is never banned."""

    def __init__(self, dialer: rpc.Dialer) -> None:
        self._dialer = dialer
        self._peers: dict[str, Peer] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Peer]:
        peer = self._peers.get(address) or self._peers.setdefault(address, Peer(address, self._dialer))
        if peer.expiry:
            peer.expiry.cancel()
        peer.users += 1
        try:
            yield peer
        finally:
            peer.users -= 1
            if not peer.users:
                peer.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._forget, address)

    def _forget(self, address: str) -> None:
        self._peers[address].hang_up()
        closing = asyncio.create_task(self._peers.pop(address).channel.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
