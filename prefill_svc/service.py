"""The Prefill service of worker.proto.

The router asks a prefill group for only one token, so the sequence finishes when its prompt is computed.
A lease then keeps its blocks for the decode group.
"""

from contextlib import suppress
from typing import Any

import grpc

from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.role import RoleService, WorkerContext
from kvbaton.prefill_svc.lease import Lease
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.transfer_pb2 import KvLocation
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress


class Prefill(RoleService):
    kind = ROLE_PREFILL
    name = "prefill"
    service = "kvbaton.v1.Prefill"

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker)
        self.leases: dict[int, Lease] = {}  # by attempt id
        self._timeout = worker.settings.transfer_timeout

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_PrefillServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def begin_hand_off(self, sequence: Sequence) -> None:
        attempt_id, info = sequence.request.attempt_id, self.worker.info

        def on_end() -> None:
            del self.leases[attempt_id]
            self.unpin_after_transfer(sequence)

        location = KvLocation(
            endpoints=self.worker.kv_endpoints,
            kv_dtype=info.kv_dtype,
            block_size=info.block_size,
            blocks=sequence.blocks,
        )
        lease = self.leases[attempt_id] = Lease(location, len(sequence.tokens), self._timeout, on_end)
        self.pin_for_transfer(sequence, lease.end)
        lease.advance(sequence.num_computed)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        for chunk in (output.chunk for output in outputs):
            if lease := self.leases.get(chunk.sequence.request.attempt_id):
                lease.advance(chunk.stop)
        super().on_outputs(outputs)

    async def Follow(self, _: Any, context: rpc.Context) -> None:
        request = None
        with suppress(TimeoutError):
            request = await within(self._timeout, context.read())
        lease = self.leases.get(request.attempt_id) if isinstance(request, FollowRequest) else None
        if lease is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "The lease has ended.")
        try:
            progress = LeaseProgress(location=lease.location, ready_tokens=lease.num_ready)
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
