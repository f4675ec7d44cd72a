"""Fills slots of one rank's cache from the ranks of another group."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import grpc

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.watchdog import within
from kvbaton.kvtransfer import tcp
from kvbaton.kvtransfer.memory import KvMemory, token_bytes
from kvbaton.kvtransfer.peers import Peer, Peers
from kvbaton.kvtransfer.plan import KvSlice, Slots, plan, slots_of
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation, Piece, PullRequest
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub

TRANSPORTS = ("shared_memory", "tcp", "grpc")  # fastest first
BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, OSError, EOFError)  # a timeout is an OSError


def broken_transfer(failure: BaseException, timeout: float) -> KvbatonError:
    cause = failure.details() if isinstance(failure, grpc.aio.AioRpcError) else str(failure)
    return KvbatonError(cause or f"The source was silent for {timeout} s.", Code.UNAVAILABLE)


class Puller:
    def __init__(
        self, memory: KvMemory, transport: str, timeout: float, dialer: rpc.Dialer = rpc.Dialer()
    ) -> None:
        """`transport` is the fastest to try."""
        self._memory, self._transport, self._timeout = memory, transport, timeout
        self._peers = Peers(dialer)

    async def pull(self, location: KvLocation, tokens: range, into: Slots) -> Counter[str]:
        """Returns the bytes that each transport carried. Raises UNAVAILABLE unless all arrived."""
        theirs = slots_of(location.blocks, location.block_size, tokens)
        carried: Counter[str] = Counter()
        try:
            async with asyncio.TaskGroup() as reads:
                for index, part in plan(
                    self._memory.part, [KvSlice.of(holder) for holder in location.endpoints]
                ):
                    reads.create_task(
                        self._read(location.endpoints[index], part, location.kv_dtype, theirs, into, carried)
                    )
        except* BROKEN as failures:
            raise broken_transfer(failures.exceptions[0], self._timeout) from None
        return carried

    async def _read(
        self, holder: KvEndpoint, part: KvSlice, dtype: str, theirs: Slots, ours: Slots, carried: Counter[str]
    ) -> None:
        layers, heads = part.spans()
        request = PullRequest(slots=theirs.tolist(), layers=layers, heads=heads)
        size = token_bytes(part, self._memory.head_size, dtype)

        async def write(slots: Slots, data: memoryview) -> None:
            await self._memory.write(slots, part, data, dtype)

        async with self._peers.use(holder.address) as peer:
            shared = peer.shared_memory(holder.segment) if self._transport == "shared_memory" else None
            if (
                not shared
                and self._transport != "grpc"
                and (link := await peer.borrow(holder, self._timeout))
            ):
                with ExitStack() as on_failure:
                    on_failure.callback(link.close)
                    await link.ask(request)
                    for some in tcp.split(ours, size, tcp.PIECE_BYTES):
                        await write(some, await link.receive(len(some) * size))
                    on_failure.pop_all()
                peer.idle.append(link)
                carried["tcp"] += len(ours) * size
            else:
                await self._call(peer, request, shared, ours, size, write)
                carried["shared_memory" if shared else "grpc"] += len(ours) * size

    async def _call(
        self,
        peer: Peer,
        request: PullRequest,
        shared: memoryview | None,
        ours: Slots,
        size: int,
        write: Callable[[Slots, memoryview], Awaitable[None]],
    ) -> None:
        request.shared_memory, done = bool(shared), 0
        call = KvTransferStub(peer.channel).Pull(metadata=peer.metadata)
        try:
            await within(self._timeout, call.write(request))
            while isinstance(piece := await within(self._timeout, call.read()), Piece):
                data = (
                    shared[piece.offset :][: piece.tokens * size]
                    if shared
                    else memoryview(bytearray(piece.data))
                )
                await write(ours[done : done + piece.tokens], data)
                done += piece.tokens
                if shared:
                    await within(self._timeout, call.write(PullRequest()))
        finally:
            call.cancel()
        if done != len(ours):
            raise EOFError(f"{done} of {len(ours)} tokens arrived")
