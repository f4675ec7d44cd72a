"""The Prefill service of worker.proto.

The router asks a prefill group for only one token, so the sequence finishes when its prompt is computed.
A lease then keeps its blocks for the decode group.
"""

from weakref import WeakSet

from kvbaton.common import rpc
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.role import RoleService, WorkerContext
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL
from kvbaton.protos.v1.worker_pb2 import AddRequest


class Prefill(RoleService):
    kind = ROLE_PREFILL
    name = "prefill"
    service = "kvbaton.v1.Prefill"

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker)
        self._to_hand_off: WeakSet[EngineRequest] = WeakSet()

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_PrefillServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def admit(self, add: AddRequest, sequence: Sequence) -> None:
        if add.hand_off:
            self._to_hand_off.add(sequence.request)
        super().admit(add, sequence)

    def on_ready(self, sequence: Sequence, cached: int) -> None:
        super().on_ready(sequence, cached)
        if sequence.request in self._to_hand_off:
            self.transfers.lease_hand_off(sequence)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        for chunk in (output.chunk for output in outputs):
            if lease := self.transfers.leases.hand_offs.get(chunk.sequence.request.attempt_id):
                lease.advance(chunk.sequence.tables, chunk.stop)
        super().on_outputs(outputs)
