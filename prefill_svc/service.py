"""The Prefill service of worker.proto.

The router asks a prefill group for only one token, so the sequence finishes when its prompt is computed.
A lease then keeps its blocks for the decode group.
"""

from kvbaton.common import rpc
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.lease import Lease
from kvbaton.engine.worker.role import RoleService
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL


class Prefill(RoleService):
    kind = ROLE_PREFILL
    name = "prefill"
    service = "kvbaton.v1.Prefill"

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_PrefillServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def begin_hand_off(self, sequence: Sequence) -> None:
        attempt_id, timeout = sequence.request.attempt_id, self.worker.settings.transfer_timeout

        def on_end() -> None:
            del self.leases.hand_offs[attempt_id]
            self.unpin_after_transfer(sequence)

        lease = Lease(self.leases.location_of(sequence.blocks), len(sequence.tokens), timeout, on_end)
        self.leases.hand_offs[attempt_id] = lease
        self.pin_for_transfer(sequence, lease.end)
        lease.advance(sequence.num_computed)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        for chunk in (output.chunk for output in outputs):
            if lease := self.leases.hand_offs.get(chunk.sequence.request.attempt_id):
                lease.advance(chunk.stop)
        super().on_outputs(outputs)
