"""The part of `grpc.aio` that kvbaton uses, on the simulated network.

The generated stubs and servicers run on it unchanged, and messages are really serialized. Deadlines,
keepalive pings and flow control are not simulated.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self, cast

import grpc
from grpc_health.v1 import health

from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata
from kvbaton.common.service import log
from kvbaton.simulation.network import Host, Pipe

_OPEN, _CANCEL = object(), object()  # from the client. Its other messages are bytes.


@dataclass
class _Status(Exception):
    """The last thing that a server sends in a call."""

    code: grpc.StatusCode
    details: str = ""
    trailers: Metadata = ()


_CONNECTION_LOST = _Status(grpc.StatusCode.UNAVAILABLE, "The connection is lost.")


class MemoryGrpc:
    """Stands in for the `grpc.aio` module, and for a gRPC server, in one host's code."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def insecure_channel(self, address: str, options: object = None) -> "_Channel":
        return _Channel(self._host, address)

    def server(self) -> rpc.Server:
        return rpc.Server(cast(grpc.aio.Server, self), 0, health.aio.HealthServicer(), [], "", False)

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        self._host.handlers |= {f"/{service}/{method}": handler for method, handler in handlers.items()}

    def add_generic_rpc_handlers(self, handlers: object) -> None:
        """The generated code adds every handler in both ways."""


class _Channel:
    def __init__(self, host: Host, address: str) -> None:
        self.host, self.address = host, address
        self.calls: dict[_ClientCall, None] = {}  # an ordered set of the open ones

    def stream_stream(self, path: str, request_serializer: Any, response_deserializer: Any, **_: Any) -> Any:
        return partial(_ClientCall, self, path, request_serializer, response_deserializer)

    unary_unary = unary_stream = stream_stream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for call in list(self.calls):
            call.cancel()


class _ClientCall:
    def __init__(
        self,
        channel: _Channel,
        path: str,
        serialize: Callable[[Any], bytes],
        deserialize: Callable[[bytes], Any],
        request: object = None,
        metadata: Metadata = (),
        **_: object,
    ) -> None:
        self._channel, self._serialize, self._deserialize = channel, serialize, deserialize
        self._inbox: asyncio.Queue[bytes | _Status] = asyncio.Queue()
        self._initial_metadata: Metadata = ()
        client = channel.host
        if not client.alive or (server := client.network.hosts.get(channel.address)) is None:
            self._inbox.put_nowait(_CONNECTION_LOST)
            return
        channel.calls[self] = client.on_exit[self._on_client_exit] = None
        server_side = _ServerCall(server, path, metadata, Pipe(server, client, self._receive))
        self._to_server = Pipe(client, server, server_side.receive)
        self._to_server.send(_OPEN)
        if request is not None:
            self._to_server.send(serialize(request))

    async def write(self, message: object) -> None:
        if self not in self._channel.calls:
            raise asyncio.InvalidStateError("The call has ended.")
        self._to_server.send(self._serialize(message))

    async def read(self) -> Any:
        if isinstance(message := await self._inbox.get(), bytes):
            return self._deserialize(message)
        self._inbox.put_nowait(message)  # for any further read
        if message.code is grpc.StatusCode.OK:
            return grpc.aio.EOF
        initial, trailers = grpc.aio.Metadata(*self._initial_metadata), grpc.aio.Metadata(*message.trailers)
        raise grpc.aio.AioRpcError(message.code, initial, trailers, message.details)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.read().__await__()

    def cancel(self) -> None:
        if self in self._channel.calls:
            self._to_server.send(_CANCEL)
            self._receive(_Status(grpc.StatusCode.CANCELLED))

    def _receive(self, message: bytes | Metadata | _Status) -> None:
        if isinstance(message, tuple):
            self._initial_metadata = message
        elif self in self._channel.calls:
            self._inbox.put_nowait(message)
            if isinstance(message, _Status):
                del self._channel.calls[self], self._channel.host.on_exit[self._on_client_exit]

    def _on_client_exit(self, crashed: bool) -> None:
        if crashed:
            self._to_server.lose_messages_in_transit()
        self.cancel()


class _ServerCall:
    """It is also the context that the servicer's method is given."""

    def __init__(self, host: Host, path: str, metadata: Metadata, to_client: Pipe) -> None:
        self._host, self._path, self._metadata, self._to_client = host, path, metadata, to_client
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        host.on_exit[self._on_server_exit] = None

    def receive(self, message: object) -> None:
        if isinstance(message, bytes):
            self._inbox.put_nowait(message)
        elif message is _CANCEL:
            self._end(_Status(grpc.StatusCode.CANCELLED))
        elif self._is_open:
            self._task = asyncio.create_task(self._serve())

    async def read(self) -> Any:
        return self._host.handlers[self._path].request_deserializer(await self._inbox.get())

    async def write(self, message: object) -> None:
        if self._is_open:
            self._to_client.send(self._host.handlers[self._path].response_serializer(message))

    async def abort(self, code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> NoReturn:
        raise _Status(code, details, trailers)

    async def send_initial_metadata(self, metadata: Metadata) -> None:
        self._to_client.send(metadata)

    def invocation_metadata(self) -> Metadata:
        return self._metadata

    async def __aiter__(self) -> AsyncIterator[Any]:
        while True:
            yield await self.read()

    @property
    def _is_open(self) -> bool:
        return self._on_server_exit in self._host.on_exit

    async def _serve(self) -> None:
        handler, status = self._host.handlers[self._path], _Status(grpc.StatusCode.OK)
        try:
            if handler.stream_stream:
                await handler.stream_stream(self, self)
            elif handler.unary_stream:
                await handler.unary_stream(await self.read(), self)
            else:
                await self.write(await handler.unary_unary(await self.read(), self))
        except _Status as aborted:
            status = aborted
        except Exception:
            log.exception("%s has failed", self._path)
            status = _Status(grpc.StatusCode.UNKNOWN)
        self._task = None
        self._end(status)

    def _on_server_exit(self, crashed: bool) -> None:
        if crashed:
            self._to_client.lose_messages_in_transit()
        self._end(_CONNECTION_LOST)

    def _end(self, status: _Status) -> None:
        if self._is_open:
            del self._host.on_exit[self._on_server_exit]
            self._to_client.send(status)
            if self._task:
                self._task.cancel()
