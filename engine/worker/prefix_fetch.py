"""Gets a prompt's cached prefix: from a peer as far as that has it, and then from the disk.

That only saves time, so each has a deadline and may come to nothing.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from kvbaton.common.cache_sources import CacheSource
from kvbaton.common.service import log
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.worker.disk_tier import DiskTier
from kvbaton.engine.worker.kv_receiver import KvReceiver, PullResult

MIN_SECONDS = 1.0  # that a source is given. It gets longer if computing the tokens would take longer.


class PrefixFetch:
    def __init__(
        self,
        engine: Engine,
        receiver: KvReceiver,
        disk: DiskTier | None,
        sequence: Sequence,
        on_end: Callable[[], None],
    ) -> None:
        """It starts by itself. At `on_end` the sequence is running, unless it was aborted."""
        self._engine, self._receiver, self._disk = engine, receiver, disk
        self._sequence, self._on_end = sequence, on_end
        self._cancel_source: Callable[[], object] | None = None
        asyncio.get_running_loop().call_soon(self._try_peer)

    def cancel(self) -> None:
        """Stops the source that is being tried. For an aborted sequence, no other follows."""
        if self._cancel_source:
            self._cancel_source()

    def _try_peer(self) -> None:
        if (peer := self._sequence.request.peer) and self._lacks(peer.tokens):
            self._start(
                "peer", peer.tokens, partial(self._receiver.start, self._sequence, peer), self._try_disk
            )
        else:
            self._try_disk()

    def _try_disk(self) -> None:
        disk, num_tokens = self._disk, self._sequence.request.num_disk_tokens
        if disk and disk.is_readable and self._lacks(num_tokens):
            self._start("disk", num_tokens, partial(disk.start_load, self._sequence), self._end)
        else:
            self._end()

    def _end(self) -> None:
        if self._sequence.state is SequenceState.RECEIVING:
            self._engine.scheduler.finish_fetching(self._sequence)
        self._on_end()

    def _lacks(self, num_tokens: int) -> bool:
        return self._sequence.state is SequenceState.RECEIVING and self._sequence.num_computed < num_tokens

    def _start(
        self,
        source: CacheSource,
        num_tokens: int,
        start: Callable[[Callable[[PullResult], None]], Callable[[], object]],
        then: Callable[[], None],
    ) -> None:
        engine, sequence = self._engine, self._sequence
        cached, started = sequence.num_computed, engine.clock()
        size = StepSize().plus(cached, num_tokens - cached)
        compute_seconds = engine.scheduler.policy.cost_model.seconds(size)

        def finish(result: PullResult) -> None:
            deadline.cancel()
            if sequence.state is SequenceState.RECEIVING:
                if result.num_tokens:
                    engine.scheduler.add_fetched(sequence, result.num_tokens)
                    engine.load_meter.count_hit(source, result.num_tokens - cached, result.num_bytes)
                if source == "disk" and self._disk:
                    self._disk.observe_load(
                        engine.clock() - started, compute_seconds * bool(result.num_tokens)
                    )
                elif not result.num_tokens:
                    self._count_peer_miss(result.error, engine.clock() - started, compute_seconds)
            then()

        self._cancel_source = start(finish)
        deadline = asyncio.get_running_loop().call_later(max(compute_seconds, MIN_SECONDS), self.cancel)

    def _count_peer_miss(self, error: str, seconds: float, compute_seconds: float) -> None:
        engine, peer = self._engine, self._sequence.request.peer
        engine.metrics.peer_misses.inc()
        log.info("A cached prefix did not arrive from %s", error or f"{peer and peer.address} in time")
        if seconds > compute_seconds:  # so that the routers stop asking
            engine.load_meter.observe_pull(0, seconds, engine.clock())
