"""Pulls a sequence's KV from another group: a hand-off's, while it is computed, or a cached prefix."""

import asyncio
from collections import Counter

from kvbaton.common import rpc
from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.tracing import start_span
from kvbaton.common.watchdog import within
from kvbaton.engine.core.kv_sources import Received
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.kvtransfer.peers import Peers
from kvbaton.kvtransfer.plan import slot_mapping, state_slots
from kvbaton.kvtransfer.puller import TRANSFER_ERRORS, transfer_error
from kvbaton.protos.v1.transfer_pb2 import KvLocation
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress, PrefixSource
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub

MAX_PULL_TOKENS = 512  # at a time, so that the lease is renewed during a long transfer


class KvReceiver:
    def __init__(self, engine: Engine, timeout: float, dialer: rpc.Dialer) -> None:
        self._engine, self._kv, self._timeout = engine, engine.scheduler.kv, timeout
        self._peers = Peers(dialer)

    async def pull(self, sequence: Sequence, source: str | PrefixSource) -> Received:
        """`source` is the address of a hand-off's prefill group, or a cache.

        Raises UNAVAILABLE unless the source confirms that it held the blocks to the end. However it ends,
        nothing writes to the sequence's blocks afterwards.
        """
        address, prefix = (source, None) if isinstance(source, str) else (source.address, source)
        span, received = start_span("pull KV", sequence.request.span.traceparent), Counter[str]()
        try:
            starts, stop = await self._follow(sequence, address, prefix, received)
        except asyncio.CancelledError:
            span.end("cancelled", source=address)
            raise
        except Exception as error:  # whatever it is, the KV can be computed
            span.end(str(error), source=address)
            raise KvbatonError(f"{address}: {error}", Code.UNAVAILABLE) from None
        span.end(source=address, bytes=received.total(), transport=",".join(received))
        self._engine.load_meter.kv_bytes_received += received.total()
        for transport, size in received.items():
            self._engine.metrics.received_bytes.labels(transport).inc(size)
        return Received(starts, stop, received.total())

    async def _follow(
        self, sequence: Sequence, address: str, prefix: PrefixSource | None, received: Counter[str]
    ) -> tuple[list[int], int]:
        """Adds the bytes of each transport to `received`."""
        engine, pulled = self._engine, sequence.num_computed
        async with self._peers.use(address) as peer:
            stub = DecodeStub if prefix and prefix.role == ROLE_DECODE else PrefillStub
            call = stub(peer.channel).Follow(metadata=peer.metadata)

            async def read() -> LeaseProgress | None:
                message = await within(self._timeout, call.read())
                return message if isinstance(message, LeaseProgress) else None

            try:
                await within(self._timeout, call.write(self._first_request(sequence, prefix)))
                if not (progress := (first := await read())):
                    raise EOFError("The lease ended before it began.")
                engine.load_meter.observe_kv_dtype(first.location.kv_dtype, engine.ranks.sizes.kv_dtype)
                total = first.ready_tokens if prefix else len(sequence.tokens)
                if (lacks := self._kv.reserve(sequence, total)) is None:
                    raise KvbatonError("This group has no room for the KV.")
                # With smaller blocks than ours, the source may lack the beginning of our first block.
                starts = list(map(max, lacks, first.starts))
                while progress:
                    stop = progress.state_position or total
                    while pulled < progress.ready_tokens:
                        tokens = range(pulled, min(pulled + MAX_PULL_TOKENS, progress.ready_tokens))
                        is_last = tokens.stop == total
                        received += await self._pull_tokens(sequence, first.location, starts, tokens, is_last)
                        pulled = tokens.stop
                        await within(self._timeout, call.write(FollowRequest(pulled_tokens=pulled)))
                    progress = await read()  # None only once the call has ended OK
                if pulled != total:
                    raise EOFError(f"The lease ended after {pulled} of {total} tokens.")
            except TRANSFER_ERRORS as failure:
                raise transfer_error(failure, self._timeout) from None
            finally:
                call.cancel()
        return starts, stop

    async def _pull_tokens(
        self, sequence: Sequence, location: KvLocation, starts: list[int], tokens: range, with_state: bool
    ) -> Counter[str]:
        engine, received, started = self._engine, Counter[str](), self._engine.clock()
        for part, start in zip(self._kv.spec.parts, starts, strict=True):
            if needed := range(max(start, tokens.start), tokens.stop):
                into = slot_mapping(sequence.tables.pages_of(part), self._kv.block_size, needed)
                received += await engine.ranks.pull(location, part.index, needed, into)
        if with_state and (state := self._kv.spec.state) and (held := sequence.tables.state):
            rows = state.stores.rows
            received += await engine.ranks.pull(
                location, state.index, range(rows), state_slots(held.own, rows)
            )
        moved = len(range(max(min(starts), tokens.start), tokens.stop))
        if size := moved + with_state * self._kv.spec.state_tokens(self._kv.block_size):
            engine.load_meter.observe_pull(size, engine.clock() - started, engine.clock())
        engine.metrics.pulled_tokens.inc(moved)
        return received

    def _first_request(self, s: Sequence, prefix: PrefixSource | None) -> FollowRequest:
        request = FollowRequest(attempt_id=s.request.attempt_id, pulled_tokens=s.num_computed)
        if prefix:  # the hashes are of the sequence's own tokens, salt and adapter, so it gets no other's KV
            tokens, request.group_id = s.tokens[: min(prefix.tokens, len(s.tokens) - 1)], prefix.group_id
            request.block_hashes.extend(
                extend_hashes([], tokens, prefix.block_size, s.cache_salt, s.adapter_digest)
            )
        elif len(s.choices) > 1 and (position := self._kv.resume_position(len(s.tokens))) > s.num_computed:
            request.state_position = position  # its forks need a snapshot there
        return request
