"""The sending side of a transfer: the KvTransfer service, which serves slices of one rank's cache."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.kvtransfer import tcp
from kvbaton.kvtransfer.memory import KvMemory, token_bytes
from kvbaton.kvtransfer.plan import KvSlice, Slots
from kvbaton.kvtransfer.segment import StagingBuffers
from kvbaton.protos.v1 import transfer_pb2_grpc
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvPiece, PullRequest

SERVICE = "kvbaton.v1.KvTransfer"
MESSAGE_BYTES = 256 << 10  # Python's gRPC is fastest near this size
STAGING_BUFFER_BYTES = 4 << 20
NUM_STAGING_BUFFERS = 16


class KvSource:
    def __init__(self, memory: KvMemory, transport: str, timeout: float) -> None:
        """`transport` is the fastest one to offer. The slower ones are offered too."""
        self._memory, self._transport, self._timeout = memory, transport, timeout
        buffer_bytes = max(STAGING_BUFFER_BYTES, token_bytes(memory.kv_slice, memory.head_size, memory.dtype))
        self._staging = (
            StagingBuffers(buffer_bytes, NUM_STAGING_BUFFERS) if transport == "shared_memory" else None
        )

    def add_to(self, server: rpc.Server, address: str) -> KvEndpoint:
        transfer_pb2_grpc.add_KvTransferServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        layers, heads = self._memory.kv_slice.ranges()
        segment = self._staging.segment.description if self._staging else None
        endpoint = KvEndpoint(address=address, layers=layers, heads=heads, segment=segment)
        if self._transport != "grpc" and not server.encrypted:
            listener = tcp.Listener(
                rpc.bind(server.host, 0, "--kv-transport"), self._read_for_tcp, self._timeout
            )
            server.background_tasks.append(asyncio.create_task(listener.run()))
            endpoint.tcp_port, endpoint.tcp_secret = listener.port, listener.tcp_secret
        return endpoint

    async def Pull(self, _: Any, context: rpc.Context) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                request = await context.read()
            if not isinstance(request, PullRequest):
                return
            slots, kv_slice = self._validate(request)
            if request.shared_memory and self._staging:
                await self._send_by_shared_memory(context, slots, kv_slice, self._staging)
            else:
                await self._send_by_grpc(context, slots, kv_slice)
        except TimeoutError:
            silent = f"The puller was silent for {self._timeout} s."
            await rpc.abort(context, KvbatonError(silent, Code.DEADLINE_EXCEEDED))
        except KvbatonError as error:
            await rpc.abort(context, error)

    async def _send_by_shared_memory(
        self, context: rpc.Context, slots: Slots, kv_slice: KvSlice, staging: StagingBuffers
    ) -> None:
        for piece_slots, size in self._pieces(slots, kv_slice, staging.buffer_bytes):
            async with asyncio.timeout(self._timeout), staging.acquire() as offset:
                await self._memory.read(piece_slots, kv_slice, staging.segment.memory[offset : offset + size])
                await context.write(KvPiece(tokens=len(piece_slots), offset=offset))
                if not isinstance(await context.read(), PullRequest):
                    raise KvbatonError("The puller did not acknowledge a piece.")

    async def _send_by_grpc(self, context: rpc.Context, slots: Slots, kv_slice: KvSlice) -> None:
        for piece_slots, size in self._pieces(slots, kv_slice, MESSAGE_BYTES):
            data = bytearray(size)
            await self._memory.read(piece_slots, kv_slice, memoryview(data))
            async with asyncio.timeout(self._timeout):
                await context.write(KvPiece(tokens=len(piece_slots), data=bytes(data)))

    async def _read_for_tcp(self, request: PullRequest, buffer: tcp.Buffer) -> AsyncIterator[memoryview]:
        slots, kv_slice = self._validate(request)
        for piece_slots, size in self._pieces(slots, kv_slice, tcp.PIECE_BYTES):
            await self._memory.read(piece_slots, kv_slice, buffer.view(size))
            yield buffer.view(size)

    def _validate(self, request: PullRequest) -> tuple[Slots, KvSlice]:
        slots, kv_slice = np.array(request.slots, np.int32), KvSlice.of(request)
        if not kv_slice or kv_slice & self._memory.kv_slice != kv_slice:
            raise KvbatonError(f"This rank holds {self._memory.kv_slice}, not {kv_slice}.")
        if ((slots < 0) | (slots >= self._memory.slots)).any():
            raise KvbatonError(f"This pool has only {self._memory.slots} slots.")
        return slots, kv_slice

    def _pieces(self, slots: Slots, kv_slice: KvSlice, max_bytes: int) -> Iterator[tuple[Slots, int]]:
        size = token_bytes(kv_slice, self._memory.head_size, self._memory.dtype)
        return ((piece_slots, len(piece_slots) * size) for piece_slots in tcp.split(slots, size, max_bytes))
