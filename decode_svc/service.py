"""The Decode service of worker.proto: the receiving side of a hand-off."""

import asyncio
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from weakref import WeakKeyDictionary

from kvbaton.common import rpc
from kvbaton.common.service import log
from kvbaton.engine.core.kv_sources import FromHandOff, Received
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.role import RoleService, WorkerContext
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.protos.v1.worker_pb2 import AddRequest, Command, SampledToken


class PullState(Enum):
    NOT_STARTED = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass
class HandOff:
    """A sequence in the state RECEIVING. It waits for two things, which may come in either order: the end
    of the KV pull, and the router's StartDecode."""

    sequence: Sequence
    pull: PullState = PullState.NOT_STARTED
    received: Received | None = None  # only if the prefill group held the blocks until all had arrived
    first_tokens: list[SampledToken] | None = None  # None until StartDecode


class Decode(RoleService):
    kind = ROLE_DECODE
    name = "decode"
    service = "kvbaton.v1.Decode"

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker)
        self.hand_offs: dict[EngineRequest, HandOff] = {}
        self._failed_pulls: WeakKeyDictionary[EngineRequest, str] = WeakKeyDictionary()

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_DecodeServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def admit(self, add: AddRequest, sequence: Sequence) -> None:
        if add.hand_off:
            sequence.request.kv_sources = [FromHandOff()]
            self.scheduler.add(sequence, receives_kv=True)
        else:
            super().admit(add, sequence)

    def on_ready(self, sequence: Sequence, cached: int) -> None:
        super().on_ready(sequence, cached)
        if sequence.request.is_handed_off:
            self.hand_offs[sequence.request] = HandOff(sequence)

    def handle_command(self, request: EngineRequest, command: Command) -> None:
        hand_off = self.hand_offs.get(request)
        if command.HasField("start_pull") and hand_off and hand_off.pull is PullState.NOT_STARTED:
            self._start_pull(hand_off, command.start_pull.address)
        elif command.HasField("start_decode") and hand_off:
            hand_off.first_tokens = list(command.start_decode.first_tokens)
            self._finish_if_complete(hand_off)
        elif command.HasField("stop_pull"):
            self.transfers.cancel(request)
        else:
            super().handle_command(request, command)

    def abort(self, request: EngineRequest, choice: int | None = None) -> None:
        super().abort(request, choice)
        if not self.scheduler.sequences_of(request):
            self.hand_offs.pop(request, None)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        """A failed pull counts only once its KV is being recomputed. A cancelled request's pull fails too, if
        the prefill group hears of the cancellation first."""
        for request in (output.chunk.sequence.request for output in outputs) if self._failed_pulls else ():
            if cause := self._failed_pulls.pop(request, None):
                request_id = request.key.rpartition("/")[2]
                log.warning("Request %s: recomputing KV that did not arrive from %s", request_id, cause)
                self.engine.metrics.failed_transfers.inc()
        super().on_outputs(outputs)

    def _start_pull(self, hand_off: HandOff, address: str) -> None:
        hand_off.pull = PullState.RUNNING
        self.transfers.pull_hand_off(hand_off.sequence, address, partial(self._on_pull_ended, hand_off))

    def _on_pull_ended(self, hand_off: HandOff, pull: asyncio.Task[Received]) -> None:
        hand_off.pull = PullState.ENDED
        if not pull.cancelled():
            if error := pull.exception():
                self._failed_pulls[hand_off.sequence.request] = str(error)
            else:
                hand_off.received = pull.result()
        self._finish_if_complete(hand_off)

    def _finish_if_complete(self, hand_off: HandOff) -> None:
        sequence, request = hand_off.sequence, hand_off.sequence.request
        if (
            self.scheduler.sequences_of(request)
            and hand_off.pull is not PullState.RUNNING
            and hand_off.first_tokens is not None
        ):
            del self.hand_offs[request]
            now = self.engine.clock()
            self.scheduler.finish_receiving(sequence, hand_off.received, hand_off.first_tokens, now)
            self.forget_if_done(request)
