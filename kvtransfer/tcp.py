"""KV over plain TCP, with no copy but the kernel's. transfer.proto has the protocol."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, suppress

from google.protobuf.message import DecodeError

from kvbaton.common.errors import KvbatonError
from kvbaton.common.watchdog import within
from kvbaton.kvtransfer.plan import Slots
from kvbaton.protos.v1.transfer_pb2 import PullRequest

PIECE_BYTES = 2 << 20
CONNECT_SECONDS = 1
_TICKET_BYTES, _MOST_REQUEST_BYTES = 16, 1 << 20

Pieces = Callable[[PullRequest, "Buffer"], AsyncIterator[memoryview]]


def split(slots: Slots, token_bytes: int, most_bytes: int) -> Iterator[Slots]:
    """Whole pages where a piece has room for one, since those copy fastest."""
    tokens = max(most_bytes // token_bytes, 1)
    tokens -= tokens % 16 if tokens > 16 else 0
    return (slots[start : start + tokens] for start in range(0, len(slots), tokens))


class Buffer:
    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def take(self, size: int) -> memoryview:
        """The same memory each time."""
        if size > len(self._memory):
            self._memory = memoryview(bytearray(size))
        return self._memory[:size]


class Connection:
    def __init__(self, link: socket.socket, timeout: float) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket, self._timeout, self._loop = link, timeout, asyncio.get_running_loop()
        self.buffer = Buffer()

    @classmethod
    async def open(cls, host: str, port: int, ticket: bytes, silence: float) -> "Connection":
        self = cls(await asyncio.to_thread(socket.create_connection, (host, port), CONNECT_SECONDS), silence)
        await self.send(ticket)
        return self

    async def ask(self, request: PullRequest) -> None:
        message = request.SerializeToString()
        await self.send(len(message).to_bytes(4, "little") + message)

    async def send(self, data: bytes | memoryview) -> None:
        await within(self._timeout, self._loop.sock_sendall(self._socket, data))

    async def receive(self, size: int, patient: bool = False) -> memoryview:
        """Valid until the next call."""
        rest = whole = self.buffer.take(size)
        async with asyncio.timeout(None if patient else self._timeout):
            while rest:
                if not (count := await self._loop.sock_recv_into(self._socket, rest)):
                    raise EOFError("The source closed the connection.")
                rest = rest[count:]
        return whole

    def close(self) -> None:
        self._socket.close()


class Listener:
    def __init__(self, link: socket.socket, pieces: Pieces, timeout: float) -> None:
        link.setblocking(False)
        self.port, self.ticket = link.getsockname()[1], secrets.token_bytes(_TICKET_BYTES)
        self._socket, self._pieces, self._timeout = link, pieces, timeout

    async def run(self) -> None:
        with self._socket:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        link, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                        tasks.create_task(self._serve(Connection(link, self._timeout)))
                    except OSError:  # out of descriptors, or the caller has already gone
                        await asyncio.sleep(0.1)

    async def _serve(self, connection: Connection) -> None:
        with closing(connection), suppress(OSError, EOFError, DecodeError, KvbatonError):
            if not hmac.compare_digest(await connection.receive(_TICKET_BYTES), self.ticket):
                return
            while (
                size := int.from_bytes(await connection.receive(4, patient=True), "little")
            ) <= _MOST_REQUEST_BYTES:
                request = PullRequest.FromString(bytes(await connection.receive(size)))
                async for piece in self._pieces(request, connection.buffer):
                    await connection.send(piece)
                    await asyncio.sleep(0)  # a send that had room did not let the loop turn
