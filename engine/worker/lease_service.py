"""The source's side of a pull: the Follow call of worker.proto, for hand-offs and for cached prefixes."""

import math
from collections.abc import Callable
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.lease import Lease
from kvbaton.protos.v1.transfer_pb2 import KvLease, KvLocation
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress

MOVE_SECONDS = 1.0  # that a draining group waits for the next pull of its moved streams' KV


class LeaseService:
    def __init__(self, engine: Engine, group_id: str, pool: KvLocation, timeout: float) -> None:
        """`pool` describes this group's KV, and has no lease."""
        self._engine, self._group_id, self._pool, self._timeout = engine, group_id, pool, timeout
        self.last_wanted = -math.inf  # when a peer last pulled a prefix, or was about to
        self.hand_offs: dict[int, Lease] = {}  # by attempt id
        self._prefixes: set[Lease] = set()

    def __len__(self) -> int:
        return len(self.hand_offs) + len(self._prefixes)

    @property
    def is_wanted(self) -> bool:
        """Whether another group is pulling KV, or soon may."""
        return bool(len(self)) or self._engine.clock() < self.last_wanted + MOVE_SECONDS

    def lease_hand_off(self, sequence: Sequence, on_end: Callable[[], None]) -> Lease:
        """The sequence must keep its blocks until `on_end`."""
        attempt_id, length = sequence.request.attempt_id, len(sequence.tokens)

        def end() -> None:
            del self.hand_offs[attempt_id]
            on_end()

        starts = self._engine.scheduler.kv.hand_off_starts(sequence)
        lease = self.hand_offs[attempt_id] = self._new_lease(starts, length, end)
        lease.advance(sequence.tables, sequence.num_computed)
        return lease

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
        if lease is None or not isinstance(request, FollowRequest):
            await context.abort(grpc.StatusCode.NOT_FOUND, "The group no longer has those blocks to spare.")
        try:
            progress = LeaseProgress(location=self._pool, starts=lease.starts)
            progress.location.lease_id, ready = lease.id, None
            while lease.held:
                if ready != lease.num_ready:
                    ready, progress.state_position = await self._open(lease, request.state_position)
                progress.ready_tokens = ready
                await context.write(progress)
                if ready == lease.num_tokens:
                    break
                await lease.wait_for_change()
                progress = LeaseProgress()
            if not await self._held_until_pulled(lease, context):
                await context.abort(grpc.StatusCode.ABORTED, "The lease ended before the pull did.")
        finally:
            lease.end()

    async def _open(self, lease: Lease, wanted_state: int) -> tuple[int, int]:
        """Lets the ranks serve what is computed so far. Returns its tokens, and those of its state or 0."""
        kv, pages, state_position = self._engine.scheduler.kv, lease.tables.pages.ravel().tolist(), 0
        terms = KvLease(
            id=lease.id, block_size=kv.block_size, pages=pages, starts=lease.starts, tokens=lease.num_ready
        )
        if kv.states and (state := lease.tables.state) and lease.num_ready == lease.num_tokens:
            kv.states.go_back(state, wanted_state)
            terms.state_pages[:], state_position = state.current, state.position
        await self._engine.ranks.open_lease(terms)
        return terms.tokens, state_position

    def _new_lease(self, starts: list[int], num_tokens: int, on_end: Callable[[], None]) -> Lease:
        def end() -> None:
            self._engine.ranks.close_lease(lease.id)
            on_end()

        lease = Lease(starts, num_tokens, self._timeout, end)
        return lease

    def _lease_prefix(self, request: FollowRequest) -> Lease | None:
        """It leaves a free block for each running sequence, so that a peer's pull preempts none."""
        scheduler, kv = self._engine.scheduler, self._engine.scheduler.kv
        if request.group_id != self._group_id:
            return None
        tables, num_tokens = kv.hold_prefix(request.block_hashes, leaving_for=len(scheduler.running))
        if num_tokens <= request.pulled_tokens:
            kv.pool.release(tables.in_order())
            return None

        def on_end() -> None:
            self._prefixes.remove(lease)
            kv.pool.release(tables.in_order())
            self.last_wanted = self._engine.clock()
            self._engine.wake()

        starts = [part.first_block(num_tokens, kv.block_size) * kv.block_size for part in kv.spec.parts]
        self._prefixes.add(lease := self._new_lease(starts, num_tokens, on_end))
        lease.advance(tables, num_tokens)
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
