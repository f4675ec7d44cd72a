"""The sending side of a transfer: the KvTransfer service, which serves one rank's leased KV."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from kvbaton.common import rpc
from kvbaton.common.addresses import bind
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.cache import KvSlice
from kvbaton.common.watchdog import within
from kvbaton.kvtransfer import tcp
from kvbaton.kvtransfer.memory import KvMemory, by_token
from kvbaton.kvtransfer.nixl import NixlAgent
from kvbaton.kvtransfer.plan import Slots, from_message, slot_mapping, split, state_slots, to_message
from kvbaton.kvtransfer.segment import SharedSegment
from kvbaton.kvtransfer.staging import Piece, Staging
from kvbaton.protos.v1 import transfer_pb2_grpc
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvPiece, PullRequest

SERVICE = "kvbaton.v1.KvTransfer"
MESSAGE_BYTES = 256 << 10  # Python's gRPC is fastest near this size
NUM_STAGING_BUFFERS = 16


class KvSource:
    def __init__(
        self, memory: KvMemory, transport: str, timeout: float, nixl: NixlAgent | None = None
    ) -> None:
        """`transport` is the first one to offer. The later ones in TRANSPORTS are offered too."""
        self._memory, self._transport, self._timeout = memory, transport, timeout
        size = max(memory.piece_bytes, *(each.token_bytes(memory.dtype) for each in memory.held.slices))
        self._endpoint = KvEndpoint(slices=map(to_message, memory.held.slices), piece_bytes=size)
        host_memory = None
        if transport in ("nixl", "shared_memory"):
            segment = SharedSegment(size * NUM_STAGING_BUFFERS)
            self._endpoint.segment.CopyFrom(segment.description)
            host_memory = segment.memory
            if nixl:
                self._endpoint.nixl.CopyFrom(nixl.expose(host_memory))
        # A NIXL peer can read all the staging buffers, so each is erased after its pull.
        self._staging = Staging(memory, size, NUM_STAGING_BUFFERS, host_memory, erases=bool(nixl))
        self._leases: dict[bytes, KvLease] = {}

    def open_lease(self, lease: KvLease) -> None:
        """It replaces an open lease with the same id."""
        self._leases[lease.id] = lease

    def close_lease(self, lease_id: bytes) -> None:
        self._leases.pop(lease_id, None)

    def add_to(self, server: rpc.Server, address: str) -> KvEndpoint:
        transfer_pb2_grpc.add_KvTransferServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        endpoint = KvEndpoint(address=address)
        endpoint.MergeFrom(self._endpoint)
        if self._transport != "grpc" and not server.encrypted:
            listener = tcp.Listener(bind(server.host, 0, "--kv-transport"), self._read, self._timeout)
            server.background_tasks.append(asyncio.create_task(listener.run()))
            endpoint.tcp_port, endpoint.tcp_secret = listener.port, listener.tcp_secret
        return endpoint

    async def Pull(self, _: Any, context: rpc.Context) -> None:
        try:
            request = await within(self._timeout, context.read())
            if not isinstance(request, PullRequest):
                return
            by_offset = request.shared_memory and self._endpoint.HasField("segment")
            async with aclosing(self._read(request, by_offset)) as pieces:
                while piece := await within(self._timeout, anext(pieces, None)):
                    if by_offset:
                        await self._send_offset(context, piece)
                    else:
                        await self._send_data(context, piece, from_message(request.slice))
        except TimeoutError:
            silent = f"The puller was silent for {self._timeout} s."
            await rpc.abort(context, KvbatonError(silent, Code.DEADLINE_EXCEEDED))
        except KvbatonError as error:
            await rpc.abort(context, error)

    async def _send_offset(self, context: rpc.Context, piece: Piece) -> None:
        assert piece.offset is not None
        async with asyncio.timeout(self._timeout):
            await context.write(KvPiece(tokens=piece.tokens, offset=piece.offset))
            if not isinstance(await context.read(), PullRequest):
                raise KvbatonError("The puller did not acknowledge a piece.")

    async def _send_data(self, context: rpc.Context, piece: Piece, kv_slice: KvSlice) -> None:
        tokens = by_token(piece.data, kv_slice, piece.tokens)
        step = max(MESSAGE_BYTES // tokens[:, 0].size, 1)
        for part in (tokens[:, start : start + step] for start in range(0, piece.tokens, step)):
            await within(self._timeout, context.write(KvPiece(tokens=part.shape[1], data=part.tobytes())))

    async def _read(self, request: PullRequest, by_offset: bool = False) -> AsyncGenerator[Piece]:
        memory, kv_slice, lease = self._memory, from_message(request.slice), self._lease_of(request)
        if not kv_slice or not any(each & kv_slice == kv_slice for each in memory.held.slices):
            raise KvbatonError(f"This rank holds {memory.held.slices}, not {kv_slice}.")
        slots = self._slots(lease, kv_slice, range(request.tokens.start, request.tokens.stop))
        parts = split(slots, kv_slice.token_bytes(memory.dtype), self._endpoint.piece_bytes)
        async with aclosing(self._staging.read(parts, kv_slice, by_offset)) as pieces:
            async for piece in pieces:
                self._lease_of(request)  # once it has ended, the blocks may hold another request's KV
                yield piece

    def _slots(self, lease: KvLease, kv_slice: KvSlice, tokens: range) -> Slots:
        if rows := kv_slice.state_rows:
            if not lease.state_pages or tokens != range(rows):
                raise KvbatonError("The lease has no such state.")
            return state_slots(lease.state_pages, rows)
        if not (start := lease.starts[kv_slice.part]) <= tokens.start <= tokens.stop <= lease.tokens:
            raise KvbatonError(f"The lease covers only the tokens from {start} to {lease.tokens}.")
        spec = self._memory.held.spec
        tables = np.array(lease.pages, np.int32).reshape(spec.pages_per_block, -1)
        return slot_mapping(tables[spec.tables_of(spec.parts[kv_slice.part])], lease.block_size, tokens)

    def _lease_of(self, request: PullRequest) -> KvLease:
        if (lease := self._leases.get(request.lease_id)) is None:
            raise KvbatonError("The lease is unknown or has ended.", Code.NOT_FOUND)
        return lease
