"""The source's side of a pull: the Follow call of worker.proto, for hand-offs and for cached prefixes."""

import math
from collections.abc import Callable
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.worker.lease import Lease
from kvbaton.protos.v1.transfer_pb2 import KvLocation
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress


class LeaseService:
    def __init__(self, engine: Engine, group_id: str, pool: KvLocation, timeout: float) -> None:
        """`pool` describes this group's KV, and has no lease."""
        self._engine, self._group_id, self._pool, self._timeout = engine, group_id, pool, timeout
        self.last_wanted = -math.inf  # when a peer last pulled a prefix, or was about to
        self.hand_offs: dict[int, Lease] = {}  # by attempt id
        self._prefixes: set[Lease] = set()

    def __len__(self) -> int:
        return len(self.hand_offs) + len(self._prefixes)

    def lease_hand_off(
        self, attempt_id: int, blocks: list[int], num_tokens: int, on_end: Callable[[], None]
    ) -> Lease:
        def end() -> None:
            del self.hand_offs[attempt_id]
            on_end()

        return self.hand_offs.setdefault(attempt_id, self._new_lease(blocks, num_tokens, end))

    async def follow(self, context: rpc.Context) -> None:
        request, lease = None, None
        with suppress(TimeoutError):
            request = await within(self._timeout, context.read())
        if isinstance(request, FollowRequest):
            lease = (
                self._lease_prefix(request)
                if request.block_hashes
                else self.hand_offs.get(request.attempt_id)
            )
        if lease is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "The group no longer has those blocks to spare.")
        try:
            await self._engine.ranks.open_lease(lease.terms)
            progress = LeaseProgress(location=self._pool, ready_tokens=lease.num_ready)
            progress.location.lease_id = lease.terms.id
            while lease.held:
                await context.write(progress)
                if progress.ready_tokens == lease.num_tokens:
                    break
                await lease.wait_for_change()
                progress = LeaseProgress(ready_tokens=lease.num_ready)
            if not await self._held_until_pulled(lease, context):
                await context.abort(grpc.StatusCode.ABORTED, "The lease ended before the pull did.")
        finally:
            lease.end()

    def _new_lease(self, blocks: list[int], num_tokens: int, on_end: Callable[[], None]) -> Lease:
        def end() -> None:
            self._engine.ranks.close_lease(lease.terms.id)
            on_end()

        lease = Lease(blocks, self._engine.scheduler.kv.block_size, num_tokens, self._timeout, end)
        return lease

    def _lease_prefix(self, request: FollowRequest) -> Lease | None:
        """It leaves a free block for each running sequence, so that a peer's pull preempts none."""
        scheduler, kv = self._engine.scheduler, self._engine.scheduler.kv
        if request.group_id != self._group_id:
            return None
        blocks = kv.take_cached(request.block_hashes, keep_free=len(scheduler.running))
        if (num_tokens := len(blocks) * kv.block_size) <= request.pulled_tokens:
            kv.pool.release(blocks)
            return None

        def on_end() -> None:
            self._prefixes.remove(lease)
            kv.pool.release(blocks)
            self.last_wanted = self._engine.clock()
            self._engine.wake()

        self._prefixes.add(lease := self._new_lease(blocks, num_tokens, on_end))
        lease.advance(num_tokens)
        return lease

    async def _held_until_pulled(self, lease: Lease, context: rpc.Context) -> bool:
        try:
            while lease.held:
                request = await within(self._timeout, context.read())
                if not isinstance(request, FollowRequest):
                    return False
                if request.pulled_tokens == lease.num_tokens:
                    return lease.held
                lease.renew()
        except TimeoutError:
            pass
        return False
