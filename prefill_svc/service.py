"""The prefill role: a sequence ends with its first tokens, and a lease keeps its blocks for the pull."""

from contextlib import suppress
from typing import Any

import grpc

from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.role import Group, Role, Work
from kvbaton.prefill_svc.lease import Lease
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.transfer_pb2 import KvLocation
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL
from kvbaton.protos.v1.worker_pb2 import FollowRequest, Progress, Token


class Prefill(Role):
    kind = ROLE_PREFILL
    name = "prefill"
    service = "kvbaton.v1.Prefill"

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._leases: dict[int, Lease] = {}
        self._timeout = group.settings.transfer_timeout

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_PrefillServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def begin_hand_off(self, work: Work) -> None:
        sequence, info = work.first, self.group.info

        def on_end() -> None:
            del self._leases[work.job.id]
            self.transfer_ended(work, sequence)

        offer = KvLocation(
            endpoints=self.group.endpoints,
            kv_dtype=info.kv_dtype,
            block_size=info.block_size,
            blocks=sequence.blocks,
        )
        lease = self._leases[work.job.id] = Lease(offer, len(sequence.tokens), self._timeout, on_end)
        self.transfer_started(work, sequence, lease.end)
        lease.advance(sequence.computed)

    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None:
        work = self.work[sequence.job.id]
        if lease := self._leases.get(work.job.id):
            lease.advance(sequence.computed)
        if tokens:
            work.link.report.tokens.extend(tokens)
            self.end(work, sequence)

    async def Follow(self, _: Any, context: rpc.Context) -> None:
        request = None
        with suppress(TimeoutError):
            request = await within(self._timeout, context.read())
        lease = self._leases.get(request.job) if isinstance(request, FollowRequest) else None
        if lease is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "The lease has ended.")
        try:
            progress = Progress(offer=lease.offer, ready_tokens=lease.ready)
            while lease.held:
                await context.write(progress)
                if progress.ready_tokens == lease.tokens:
                    break
                await lease.wait_for_change()
                progress = Progress(ready_tokens=lease.ready)
            if not await self._held_until_pulled(lease, context):
                await context.abort(grpc.StatusCode.ABORTED, "The lease ended before the pull did.")
        finally:
            lease.end()

    async def _held_until_pulled(self, lease: Lease, context: rpc.Context) -> bool:
        try:
            while lease.held:
                request = await within(self._timeout, context.read())
                if not isinstance(request, FollowRequest):
                    return False
                if request.pulled_tokens == lease.tokens:
                    return lease.held
                lease.renew()
        except TimeoutError:
            pass
        return False
