"""The plain TCP transport, in which only the kernel copies data. transfer.proto has the protocol."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing, suppress

from google.protobuf.message import DecodeError

from kvbaton.common.errors import KvbatonError
from kvbaton.common.watchdog import within
from kvbaton.kvtransfer.staging import Piece
from kvbaton.protos.v1.transfer_pb2 import PullRequest

CONNECT_SECONDS = 1
_SECRET_BYTES, _MAX_REQUEST_BYTES = 16, 1 << 20

PieceReader = Callable[[PullRequest], AsyncGenerator[Piece]]


class Connection:
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket, self._timeout, self._loop = sock, timeout, asyncio.get_running_loop()
        self._buffer = memoryview(bytearray())

    @classmethod
    async def open(cls, host: str, port: int, tcp_secret: bytes, io_timeout: float) -> "Connection":
        self = cls(
            await asyncio.to_thread(socket.create_connection, (host, port), CONNECT_SECONDS), io_timeout
        )
        try:
            await self.send(tcp_secret)
        except BaseException:
            self.close()
            raise
        return self

    async def send_request(self, request: PullRequest) -> None:
        message = request.SerializeToString()
        await self.send(len(message).to_bytes(4, "little") + message)

    async def send(self, data: bytes | memoryview) -> None:
        await within(self._timeout, self._loop.sock_sendall(self._socket, data))

    async def receive(self, size: int, wait_forever: bool = False) -> memoryview:
        """The returned memory is valid until the next call."""
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        unfilled = data = self._buffer[:size]
        async with asyncio.timeout(None if wait_forever else self._timeout):
            while unfilled:
                if not (count := await self._loop.sock_recv_into(self._socket, unfilled)):
                    raise EOFError("The source closed the connection.")
                unfilled = unfilled[count:]
        return data

    def close(self) -> None:
        self._socket.close()


class Listener:
    def __init__(self, sock: socket.socket, read_pieces: PieceReader, timeout: float) -> None:
        sock.setblocking(False)
        self.port, self.tcp_secret = sock.getsockname()[1], secrets.token_bytes(_SECRET_BYTES)
        self._socket, self._read_pieces, self._timeout = sock, read_pieces, timeout

    async def run(self) -> None:
        with self._socket:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        sock, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                        tasks.create_task(self._serve(Connection(sock, self._timeout)))
                    except OSError:  # out of descriptors, or the caller has already gone
                        await asyncio.sleep(0.1)

    async def _serve(self, connection: Connection) -> None:
        with closing(connection), suppress(OSError, EOFError, DecodeError, KvbatonError):
            if not hmac.compare_digest(await connection.receive(_SECRET_BYTES), self.tcp_secret):
                return
            while (
                size := int.from_bytes(await connection.receive(4, wait_forever=True), "little")
            ) <= _MAX_REQUEST_BYTES:
                request = PullRequest.FromString(bytes(await connection.receive(size)))
                async with aclosing(self._read_pieces(request)) as pieces:
                    async for piece in pieces:
                        await connection.send(piece.data)
