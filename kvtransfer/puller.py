"""Fills slots of one rank's cache from the ranks of another group."""

import asyncio
from collections import Counter

import grpc

from kvbaton.common.credentials import Credentials
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.kvtransfer.memory import KvMemory, token_bytes
from kvbaton.kvtransfer.peers import Peers
from kvbaton.kvtransfer.plan import Part, Slots, plan, slots_of
from kvbaton.protos.v1.transfer_pb2 import Holder, Offer, Piece, PullRequest
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub

TRANSPORTS = ("shared_memory", "grpc")
BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, EOFError)


def broken_transfer(failure: BaseException, timeout: float) -> KvbatonError:
    cause = failure.details() if isinstance(failure, grpc.aio.AioRpcError) else str(failure)
    return KvbatonError(cause or f"The source was silent for {timeout} s.", Code.UNAVAILABLE)


class Puller:
    def __init__(
        self, memory: KvMemory, shared_memory: bool, timeout: float, credentials: Credentials = Credentials()
    ) -> None:
        self._memory, self._shared_memory, self._timeout = memory, shared_memory, timeout
        self._peers = Peers(credentials)

    async def pull(self, offer: Offer, tokens: range, into: Slots) -> Counter[str]:
        """Returns the bytes that each transport carried. Raises UNAVAILABLE unless all arrived."""
        theirs = slots_of(offer.blocks, offer.block_size, tokens)
        carried: Counter[str] = Counter()
        try:
            async with asyncio.TaskGroup() as reads:
                for index, part in plan(self._memory.part, [Part.of(holder) for holder in offer.holders]):
                    reads.create_task(
                        self._read(offer.holders[index], part, offer.kv_dtype, theirs, into, carried)
                    )
        except* BROKEN as failures:
            raise broken_transfer(failures.exceptions[0], self._timeout) from None
        return carried

    async def _read(
        self, holder: Holder, part: Part, dtype: str, theirs: Slots, ours: Slots, carried: Counter[str]
    ) -> None:
        size, done = token_bytes(part, self._memory.head_size, dtype), 0
        async with self._peers.use(holder.address) as peer:
            shared = peer.shared_memory(holder.segment) if self._shared_memory else None
            call = KvTransferStub(peer.channel).Pull(metadata=peer.metadata)
            try:
                async with asyncio.timeout(self._timeout) as silence:
                    layers, heads = part.spans()
                    await call.write(
                        PullRequest(
                            slots=theirs.tolist(), layers=layers, heads=heads, shared_memory=bool(shared)
                        )
                    )
                    while isinstance(piece := await call.read(), Piece):
                        if shared:
                            data = shared[piece.offset : piece.offset + piece.tokens * size]
                        else:
                            data = memoryview(bytearray(piece.data))
                        self._memory.write(ours[done : done + piece.tokens], part, data, dtype)
                        done += piece.tokens
                        if shared:
                            await call.write(PullRequest())
                        silence.reschedule(asyncio.get_running_loop().time() + self._timeout)
            finally:
                call.cancel()
        if done != len(ours):
            raise EOFError(f"{done} of {len(ours)} tokens arrived")
        carried["shared_memory" if shared else "grpc"] += done * size
