"""The KvTransfer service: reads slices of one rank's cache for whoever pulls them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.kvtransfer import tcp
from kvbaton.kvtransfer.memory import KvMemory, token_bytes
from kvbaton.kvtransfer.plan import KvSlice, Slots
from kvbaton.kvtransfer.segment import Staging
from kvbaton.protos.v1 import transfer_pb2_grpc
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, Piece, PullRequest

SERVICE = "kvbaton.v1.KvTransfer"
MESSAGE_BYTES = 256 << 10  # Python's gRPC is fastest near this size
TRAY_BYTES = 4 << 20
TRAYS = 16


class Source:
    def __init__(self, memory: KvMemory, transport: str, timeout: float) -> None:
        """`transport` is the fastest to offer."""
        self._memory, self._transport, self._timeout = memory, transport, timeout
        tray_bytes = max(TRAY_BYTES, token_bytes(memory.part, memory.head_size, memory.dtype))
        self._staging = Staging(tray_bytes, TRAYS) if transport == "shared_memory" else None

    def add_to(self, server: rpc.Server, address: str) -> KvEndpoint:
        transfer_pb2_grpc.add_KvTransferServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        layers, heads = self._memory.part.spans()
        segment = self._staging.segment.description if self._staging else None
        holder = KvEndpoint(address=address, layers=layers, heads=heads, segment=segment)
        if self._transport != "grpc" and not server.encrypted:
            listener = tcp.Listener(
                rpc.bind(server.host, 0, "--kv-transport"), self._read_bare, self._timeout
            )
            server.companions.append(asyncio.create_task(listener.run()))
            holder.tcp_port, holder.ticket = listener.port, listener.ticket
        return holder

    async def Pull(self, _: Any, context: rpc.Context) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                request = await context.read()
            if not isinstance(request, PullRequest):
                return
            slots, part = self._checked(request)
            if request.shared_memory and self._staging:
                await self._lend(context, slots, part, self._staging)
            else:
                await self._stream(context, slots, part)
        except TimeoutError:
            silent = f"The puller was silent for {self._timeout} s."
            await rpc.abort(context, KvbatonError(silent, Code.DEADLINE_EXCEEDED))
        except KvbatonError as error:
            await rpc.abort(context, error)

    async def _lend(self, context: rpc.Context, slots: Slots, part: KvSlice, staging: Staging) -> None:
        for some, size in self._pieces(slots, part, staging.tray_bytes):
            async with asyncio.timeout(self._timeout), staging.tray() as offset:
                await self._memory.read(some, part, staging.segment.memory[offset : offset + size])
                await context.write(Piece(tokens=len(some), offset=offset))
                if not isinstance(await context.read(), PullRequest):
                    raise KvbatonError("The puller did not answer a piece.")

    async def _stream(self, context: rpc.Context, slots: Slots, part: KvSlice) -> None:
        for some, size in self._pieces(slots, part, MESSAGE_BYTES):
            data = bytearray(size)
            await self._memory.read(some, part, memoryview(data))
            async with asyncio.timeout(self._timeout):
                await context.write(Piece(tokens=len(some), data=bytes(data)))

    async def _read_bare(self, request: PullRequest, buffer: tcp.Buffer) -> AsyncIterator[memoryview]:
        slots, part = self._checked(request)
        for some, size in self._pieces(slots, part, tcp.PIECE_BYTES):
            await self._memory.read(some, part, buffer.take(size))
            yield buffer.take(size)

    def _checked(self, request: PullRequest) -> tuple[Slots, KvSlice]:
        slots, part = np.array(request.slots, np.int32), KvSlice.of(request)
        if not part or part & self._memory.part != part:
            raise KvbatonError(f"This rank holds {self._memory.part}, not {part}.")
        if ((slots < 0) | (slots >= self._memory.slots)).any():
            raise KvbatonError(f"This pool has only {self._memory.slots} slots.")
        return slots, part

    def _pieces(self, slots: Slots, part: KvSlice, most_bytes: int) -> Iterator[tuple[Slots, int]]:
        size = token_bytes(part, self._memory.head_size, self._memory.dtype)
        return ((some, len(some) * size) for some in tcp.split(slots, size, most_bytes))
