"""Pulls a sequence's KV from another group: a hand-off's, while it is computed, or a cached prefix."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvbaton.common import rpc
from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.tracing import Span, start_span
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.kvtransfer.peers import Peers
from kvbaton.kvtransfer.plan import slot_mapping
from kvbaton.kvtransfer.puller import TRANSFER_ERRORS, transfer_error
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress, PrefixSource
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub

MAX_PULL_TOKENS = 512  # at a time, so that the lease is renewed during a long transfer


class PullResult(NamedTuple):
    num_tokens: int = 0  # the sequence's leading tokens whose KV is in place; 0 unless the source confirmed
    num_bytes: int = 0
    error: str = ""  # empty if it succeeded or was cancelled


_Pulled = tuple[int, Counter[str]]  # as `PullResult.num_tokens`, and the bytes by transport


class KvReceiver:
    def __init__(self, engine: Engine, timeout: float, dialer: rpc.Dialer) -> None:
        self._engine, self._timeout = engine, timeout
        self._peers = Peers(dialer)

    def start(
        self, sequence: Sequence, source: str | PrefixSource, on_end: Callable[[PullResult], None]
    ) -> Callable[[], object]:
        """`source` is the address of a hand-off's prefill group, or a cache. Returns a function that cancels.

        `on_end` is called in any case, once nothing writes to the sequence's blocks any more.
        """
        address = source if isinstance(source, str) else source.address
        span = start_span("pull KV", sequence.request.span.traceparent)
        pull = asyncio.create_task(self._pull(sequence, address, None if isinstance(source, str) else source))
        pull.add_done_callback(partial(self._on_end, address, span, on_end))
        # Cancelled only once, because a cancelled pull must still wait for the ranks to stop writing.
        return lambda: pull.cancelling() or pull.cancel()

    def _on_end(
        self, address: str, span: Span, on_end: Callable[[PullResult], None], pull: asyncio.Task[_Pulled]
    ) -> None:
        if pull.cancelled():
            span.end("cancelled", source=address)
            on_end(PullResult())
        elif error := pull.exception():
            span.end(str(error), source=address)
            on_end(PullResult(error=f"{address}: {error}"))
        else:
            num_tokens, received = pull.result()
            span.end(source=address, bytes=received.total(), transport=",".join(received))
            self._engine.load_meter.kv_bytes_received += received.total()
            for transport, size in received.items():
                self._engine.metrics.received_bytes.labels(transport).inc(size)
            on_end(PullResult(num_tokens, received.total()))

    async def _pull(self, sequence: Sequence, address: str, prefix: PrefixSource | None) -> _Pulled:
        """Raises UNAVAILABLE unless the source confirms that it held the blocks to the end."""
        received: Counter[str] = Counter()
        engine, pulled = self._engine, sequence.num_computed
        async with self._peers.use(address) as peer:
            stub = DecodeStub if prefix and prefix.role == ROLE_DECODE else PrefillStub
            call = stub(peer.channel).Follow(metadata=peer.metadata)

            async def read() -> LeaseProgress | None:
                message = await within(self._timeout, call.read())
                return message if isinstance(message, LeaseProgress) else None

            async def report() -> None:
                await within(self._timeout, call.write(FollowRequest(pulled_tokens=pulled)))

            try:
                await within(self._timeout, call.write(_first_request(sequence, prefix)))
                progress = first = await read()
                if first:
                    engine.load_meter.observe_kv_dtype(first.location.kv_dtype, engine.ranks.sizes.kv_dtype)
                total = first.ready_tokens if first and prefix else len(sequence.tokens)
                while first and progress:
                    while pulled < progress.ready_tokens:
                        tokens = range(pulled, min(pulled + MAX_PULL_TOKENS, progress.ready_tokens))
                        into = slot_mapping(sequence.blocks, engine.scheduler.kv.block_size, tokens)
                        started = engine.clock()
                        received += await engine.ranks.pull(first.location, tokens, into)
                        engine.load_meter.observe_pull(len(tokens), engine.clock() - started, engine.clock())
                        engine.metrics.pulled_tokens.inc(len(tokens))
                        pulled = tokens.stop
                        await report()
                    progress = await read()  # None only once the call has ended OK
                if pulled != total:
                    raise EOFError(f"The lease ended after {pulled} of {total} tokens.")
            except TRANSFER_ERRORS as failure:
                raise transfer_error(failure, self._timeout) from None
            finally:
                call.cancel()
        return pulled, received


def _first_request(s: Sequence, prefix: PrefixSource | None) -> FollowRequest:
    request = FollowRequest(attempt_id=s.request.attempt_id, pulled_tokens=s.num_computed)
    if prefix:  # the hashes are of the sequence's own tokens, salt and adapter, so it can get no other's KV
        tokens, request.group_id = s.tokens[: min(prefix.tokens, len(s.tokens) - 1)], prefix.group_id
        request.block_hashes.extend(
            extend_hashes([], tokens, prefix.block_size, s.cache_salt, s.adapter_digest)
        )
    return request
