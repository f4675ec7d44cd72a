"""The Prefill service of worker.proto.

The router asks a prefill group for only one token, so the sequence finishes when its prompt is computed.
A lease then keeps its blocks for the decode group.
"""

from functools import partial

from kvbaton.common import rpc
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.sequence import Sequence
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
        on_end = partial(self.unpin_after_transfer, sequence)
        lease = self.leases.lease_hand_off(
            sequence.request.attempt_id, sequence.blocks, len(sequence.tokens), on_end
        )
        self.pin_for_transfer(sequence, lease.end)
        lease.advance(sequence.num_computed)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        for chunk in (output.chunk for output in outputs):
            if lease := self.leases.hand_offs.get(chunk.sequence.request.attempt_id):
                lease.advance(chunk.stop)
        super().on_outputs(outputs)
