"""The receiving side of a transfer: fills slots of one rank's cache from another group's ranks."""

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
from kvbaton.kvtransfer.plan import KvSlice, Slots, plan, slot_mapping
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation, KvPiece, PullRequest
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub

TRANSPORTS = ("shared_memory", "tcp", "grpc")  # fastest first
# A timeout is an OSError.
TRANSFER_ERRORS = (grpc.aio.AioRpcError, asyncio.InvalidStateError, OSError, EOFError)


def transfer_error(failure: BaseException, timeout: float) -> KvbatonError:
    cause = failure.details() if isinstance(failure, grpc.aio.AioRpcError) else str(failure)
    return KvbatonError(cause or f"The source was silent for {timeout} s.", Code.UNAVAILABLE)


class KvPuller:
    def __init__(
        self, memory: KvMemory, transport: str, timeout: float, dialer: rpc.Dialer = rpc.Dialer()
    ) -> None:
        """`transport` is the first to try. The slower ones in TRANSPORTS are its fallbacks."""
        self._memory, self._transport, self._timeout = memory, transport, timeout
        self._peers = Peers(dialer)

    async def pull(self, location: KvLocation, tokens: range, into: Slots) -> Counter[str]:
        """Returns the bytes that each transport carried. Raises UNAVAILABLE unless all arrived."""
        source_slots = slot_mapping(location.blocks, location.block_size, tokens)
        bytes_by_transport: Counter[str] = Counter()
        try:
            async with asyncio.TaskGroup() as reads:
                for index, kv_slice in plan(
                    self._memory.kv_slice, [KvSlice.of(endpoint) for endpoint in location.endpoints]
                ):
                    reads.create_task(
                        self._pull_slice(
                            location.endpoints[index],
                            kv_slice,
                            location.kv_dtype,
                            source_slots,
                            into,
                            bytes_by_transport,
                        )
                    )
        except* TRANSFER_ERRORS as failures:
            raise transfer_error(failures.exceptions[0], self._timeout) from None
        return bytes_by_transport

    async def _pull_slice(
        self,
        endpoint: KvEndpoint,
        kv_slice: KvSlice,
        dtype: str,
        source_slots: Slots,
        target_slots: Slots,
        bytes_by_transport: Counter[str],
    ) -> None:
        layers, heads = kv_slice.ranges()
        request = PullRequest(slots=source_slots.tolist(), layers=layers, heads=heads)
        bytes_per_token = token_bytes(kv_slice, self._memory.head_size, dtype)
        total_bytes = len(target_slots) * bytes_per_token

        async def write(slots: Slots, data: memoryview) -> None:
            await self._memory.write(slots, kv_slice, data, dtype)

        async with self._peers.use(endpoint.address) as peer:
            shared = peer.shared_memory(endpoint.segment) if self._transport == "shared_memory" else None
            if (
                not shared
                and self._transport != "grpc"
                and (connection := await peer.acquire_connection(endpoint, self._timeout))
            ):
                with ExitStack() as on_failure:
                    on_failure.callback(connection.close)
                    await connection.send_request(request)
                    for piece_slots in tcp.split(target_slots, bytes_per_token, tcp.PIECE_BYTES):
                        await write(piece_slots, await connection.receive(len(piece_slots) * bytes_per_token))
                    on_failure.pop_all()
                peer.idle_connections.append(connection)
                bytes_by_transport["tcp"] += total_bytes
            else:
                await self._pull_by_rpc(peer, request, shared, target_slots, bytes_per_token, write)
                bytes_by_transport["shared_memory" if shared else "grpc"] += total_bytes

    async def _pull_by_rpc(
        self,
        peer: Peer,
        request: PullRequest,
        shared: memoryview | None,
        target_slots: Slots,
        bytes_per_token: int,
        write: Callable[[Slots, memoryview], Awaitable[None]],
    ) -> None:
        request.shared_memory, done = bool(shared), 0
        call = KvTransferStub(peer.channel).Pull(metadata=peer.metadata)
        try:
            await within(self._timeout, call.write(request))
            while isinstance(piece := await within(self._timeout, call.read()), KvPiece):
                data = (
                    shared[piece.offset :][: piece.tokens * bytes_per_token]
                    if shared
                    else memoryview(bytearray(piece.data))
                )
                await write(target_slots[done : done + piece.tokens], data)
                done += piece.tokens
                if shared:
                    await within(self._timeout, call.write(PullRequest()))
        finally:
            call.cancel()
        if done != len(target_slots):
            raise EOFError(f"{done} of {len(target_slots)} tokens arrived")
