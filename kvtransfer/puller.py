"""The receiving side of a transfer: fills slots of one rank's cache from another group's ranks."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, nullcontext
from dataclasses import dataclass
from functools import partial

import grpc
import numpy as np

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.cache import KvSlice
from kvbaton.common.watchdog import within
from kvbaton.kvtransfer import tcp
from kvbaton.kvtransfer.memory import KvMemory, by_token
from kvbaton.kvtransfer.nixl import NixlAgent
from kvbaton.kvtransfer.peers import Peer, Peers
from kvbaton.kvtransfer.plan import Slots, from_message, plan, split, to_message
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation, KvPiece, PullRequest, Range
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub

TRANSPORTS = ("nixl", "shared_memory", "tcp", "grpc")  # in the order in which they are tried
# A timeout is an OSError.
TRANSFER_ERRORS = (grpc.aio.AioRpcError, asyncio.InvalidStateError, OSError, EOFError)


def transfer_error(failure: BaseException, timeout: float) -> KvbatonError:
    cause = failure.details() if isinstance(failure, grpc.aio.AioRpcError) else str(failure)
    return KvbatonError(cause or f"The source was silent for {timeout} s.", Code.UNAVAILABLE)


@dataclass(frozen=True)
class _Target:
    """The part of the pulling rank's cache that one source rank fills."""

    memory: KvMemory
    kv_slice: KvSlice
    slots: Slots
    dtype: str  # the source's

    @property
    def token_bytes(self) -> int:
        return self.kv_slice.token_bytes(self.dtype)

    async def write(self, slots: Slots, data: memoryview) -> None:
        await self.memory.write(slots, self.kv_slice, data, self.dtype)


# Takes the offset and size of a piece in the source's staging memory, and gives its bytes.
_StagingReader = Callable[[int, int], AbstractAsyncContextManager[memoryview]]


class KvPuller:
    def __init__(
        self,
        memory: KvMemory,
        transport: str,
        timeout: float,
        dialer: rpc.Dialer = rpc.Dialer(),
        nixl: NixlAgent | None = None,
    ) -> None:
        """`transport` is the first to try. The later ones in TRANSPORTS are its fallbacks."""
        self._memory, self._timeout, self._nixl = memory, timeout, nixl
        self._transports, self._peers = TRANSPORTS[TRANSPORTS.index(transport) :], Peers(dialer)

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        """Returns the bytes that each transport carried. Raises UNAVAILABLE unless all arrived."""
        positions = Range(start=tokens.start, stop=tokens.stop)
        sources = [from_message(each.slices[part]) for each in location.endpoints]
        bytes_by_transport = Counter[str]()

        async def pull_slice(endpoint: KvEndpoint, kv_slice: KvSlice) -> None:
            target = _Target(self._memory, kv_slice, into, location.kv_dtype)
            request = PullRequest(lease_id=location.lease_id, tokens=positions, slice=to_message(kv_slice))
            async with self._peers.use(endpoint.address) as peer:
                transport = await self._pull_by_best_transport(peer, endpoint, request, target)
            bytes_by_transport[transport] += len(into) * target.token_bytes

        try:
            async with asyncio.TaskGroup() as reads:
                for index, kv_slice in plan(self._memory.held.slices[part], sources):
                    reads.create_task(pull_slice(location.endpoints[index], kv_slice))
        except* TRANSFER_ERRORS as failures:
            raise transfer_error(failures.exceptions[0], self._timeout) from None
        return bytes_by_transport

    async def _pull_by_best_transport(
        self, peer: Peer, endpoint: KvEndpoint, request: PullRequest, target: _Target
    ) -> str:
        if self._nixl and endpoint.HasField("nixl"):
            await self._pull_by_offsets(peer, request, target, partial(self._nixl.read, endpoint.nixl))
            return "nixl"
        if "shared_memory" in self._transports and (shared := peer.shared_memory(endpoint.segment)):
            await self._pull_by_offsets(
                peer, request, target, lambda offset, size: nullcontext(shared[offset : offset + size])
            )
            return "shared_memory"
        if "tcp" in self._transports and (
            connection := await peer.acquire_connection(endpoint, self._timeout)
        ):
            await self._pull_by_tcp(connection, request, target, endpoint.piece_bytes)
            peer.idle_connections.append(connection)
            return "tcp"
        await self._pull_by_grpc(peer, request, target)
        return "grpc"

    async def _pull_by_offsets(
        self, peer: Peer, request: PullRequest, target: _Target, read: _StagingReader
    ) -> None:
        request.shared_memory = True
        async with aclosing(self._call(peer, request)) as pieces:
            async for start, piece in pieces:
                async with read(piece.offset, piece.tokens * target.token_bytes) as data:
                    await target.write(target.slots[start : start + piece.tokens], data)

    async def _pull_by_tcp(
        self, connection: tcp.Connection, request: PullRequest, target: _Target, piece_bytes: int
    ) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            await connection.send_request(request)
            for slots in split(target.slots, target.token_bytes, piece_bytes):
                await target.write(slots, await connection.receive(len(slots) * target.token_bytes))
            on_failure.pop_all()

    async def _pull_by_grpc(self, peer: Peer, request: PullRequest, target: _Target) -> None:
        """Messages are small, so several are joined for one copy into the cache."""
        parts, written = [], 0
        async with aclosing(self._call(peer, request)) as pieces:
            async for start, piece in pieces:
                parts.append(by_token(piece.data, target.kv_slice, piece.tokens))
                stop = start + piece.tokens
                if (
                    stop == len(target.slots)
                    or (stop - written) * target.token_bytes >= self._memory.piece_bytes
                ):
                    await target.write(target.slots[written:stop], np.concatenate(parts, 1).ravel().data)
                    parts, written = [], stop

    async def _call(self, peer: Peer, request: PullRequest) -> AsyncGenerator[tuple[int, KvPiece]]:
        """Yields each piece, after the index of its first token. It ends only if the call ends OK."""
        call, done = KvTransferStub(peer.channel).Pull(metadata=peer.metadata), 0
        try:
            await within(self._timeout, call.write(request))
            while isinstance(piece := await within(self._timeout, call.read()), KvPiece):
                yield done, piece
                done += piece.tokens
                if request.shared_memory:
                    await within(self._timeout, call.write(PullRequest()))
        finally:
            call.cancel()
        if done != (wanted := request.tokens.stop - request.tokens.start):
            raise EOFError(f"{done} of {wanted} tokens arrived")
