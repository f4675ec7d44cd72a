"""The decode role: a sequence grows by each token that is sampled for it, here or at a prefill group."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kvbaton.common import rpc
from kvbaton.common.service import log
from kvbaton.common.tracing import start_span
from kvbaton.decode_svc.kv_receiver import KvReceiver
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.role import Group, Role, Work
from kvbaton.protos.v1 import worker_pb2_grpc
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.protos.v1.worker_pb2 import Command, Token


@dataclass
class Arrival:
    """A hand-off from the reservation until both its halves, KV and first tokens, have ended."""

    sequence: Sequence
    confirmed: bool = False
    first_tokens: list[Token] | None = None


class Decode(Role):
    kind = ROLE_DECODE
    name = "decode"
    service = "kvbaton.v1.Decode"

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._follower = KvReceiver(
            self.engine, group.settings.transfer_timeout, group.settings.credentials()
        )
        self._arrivals: dict[Work, Arrival] = {}

    def add_to(self, server: rpc.Server) -> None:
        worker_pb2_grpc.add_DecodeServicer_to_server(self, server.grpc)  # type: ignore[arg-type]

    def begin_hand_off(self, work: Work) -> None:
        self._arrivals[work] = Arrival(work.first)

    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None:
        if tokens:
            work = self.work[sequence.job.id]
            work.link.report.tokens.extend(tokens)
            self._extend(work, sequence, tokens)

    def obey(self, work: Work, command: Command) -> None:
        arrival = self._arrivals.get(work)
        if command.HasField("pull") and arrival and not work.cancel_transfer:
            self._pull(work, arrival, command.pull.address)
        elif command.HasField("proceed") and arrival:
            arrival.first_tokens = list(command.proceed.first_tokens)
            self._take_over_if_complete(work, arrival)
        elif command.HasField("stop_pull") and work.cancel_transfer:
            work.cancel_transfer()
        else:
            super().obey(work, command)

    def end(self, work: Work, sequence: Sequence) -> None:
        self._arrivals.pop(work, None)
        super().end(work, sequence)

    def _pull(self, work: Work, arrival: Arrival, address: str) -> None:
        span = start_span("pull KV", work.span.traceparent)

        def on_end(fetch: asyncio.Task[Counter[str]]) -> None:
            if fetch.cancelled():
                span.end("cancelled", source=address)
            elif error := fetch.exception():
                request = work.start.request.rpartition("/")[2]
                log.warning(
                    "Request %s: recomputing KV that did not arrive from %s: %s", request, address, error
                )
                self.engine.metrics.failed_transfers.inc()
                span.end(str(error), source=address)
            else:
                arrival.confirmed = True
                carried = fetch.result()
                span.end(source=address, bytes=carried.total(), transport=",".join(carried))
                self.engine.load.kv_bytes_received += carried.total()
                for transport, size in carried.items():
                    self.engine.metrics.received_bytes.labels(transport).inc(size)
            self.transfer_ended(work, arrival.sequence)
            self._take_over_if_complete(work, arrival)

        fetch = asyncio.create_task(self._follower.fetch(address, arrival.sequence))
        fetch.add_done_callback(on_end)
        # Once only: a cancelled fetch still waits for its ranks to stop writing.
        self.transfer_started(work, arrival.sequence, lambda: fetch.cancelling() or fetch.cancel())

    def _take_over_if_complete(self, work: Work, arrival: Arrival) -> None:
        """Whatever did not arrive, KV or first tokens, is then simply a gap for the scheduler."""
        sequence = arrival.sequence
        if sequence.ended or work.cancel_transfer or arrival.first_tokens is None:
            return
        del self._arrivals[work]
        sequence.incoming, sequence.kept_waiting = False, bool(arrival.first_tokens)
        if arrival.confirmed:  # sampling the first tokens here needs the last one computed here
            self.scheduler.advance(sequence, len(sequence.tokens) - (0 if arrival.first_tokens else 1))
        if arrival.first_tokens:
            self._extend(work, sequence, arrival.first_tokens)

    def _extend(self, work: Work, sequence: Sequence, tokens: Iterable[Token]) -> None:
        """Appends each choice's token. A prompt's other choices become sequences of their own, which
        find its full blocks in the prefix cache."""
        ends = work.job.sampling.finish_reason
        going_on = [token for token in tokens if not ends(token.id, sequence.generated + 1)]
        if not going_on:
            self.end(work, sequence)
            return
        for token in reversed(going_on[1:]):
            tokens_so_far, hashes = [*sequence.tokens, token.id], [*sequence.hashes]
            sibling = Sequence(
                work.job, [token.choice], tokens_so_far, probation=sequence.probation, hashes=hashes
            )
            work.sequences.append(sibling)
            self.scheduler.add(sibling, first=True)
            self.guide(work, sibling)
        sequence.choices = [going_on[0].choice]
        sequence.tokens.append(going_on[0].id)
        self.guide(work, sequence)
