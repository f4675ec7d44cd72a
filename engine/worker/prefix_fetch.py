"""Gets a prompt's cached prefix: from a peer as far as that has it, and then from the disk.

That only saves time, so each has a deadline and may come to nothing.
"""

from contextlib import suppress

from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.common.watchdog import within
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.kv_sources import FromPeer, Received
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.worker.disk_tier import DiskTier
from kvbaton.engine.worker.kv_receiver import KvReceiver

MIN_SECONDS = 1.0  # that a source is given. It gets longer if computing the tokens would take longer.


class PrefixFetcher:
    def __init__(self, engine: Engine, receiver: KvReceiver, disk: DiskTier | None) -> None:
        self._engine, self._receiver, self._disk = engine, receiver, disk

    async def fetch(self, sequence: Sequence) -> None:
        engine = self._engine
        for source in sequence.request.prefix_sources:
            cached = sequence.num_computed
            if sequence.state is not SequenceState.RECEIVING or source.tokens <= cached:
                continue
            size = StepSize().plus(cached, source.tokens - cached)
            compute_seconds = engine.scheduler.policy.cost_model.seconds(size)
            if is_peer := isinstance(source, FromPeer):
                received = await self._from_peer(sequence, source, compute_seconds)
            else:
                received = await self._from_disk(sequence, source.tokens, compute_seconds)
            if received and sequence.state is SequenceState.RECEIVING:
                engine.scheduler.add_fetched(sequence, received)
                engine.load_meter.count_hit(
                    "peer" if is_peer else "disk", received.stop - cached, received.bytes
                )
            engine.scheduler.kv.trim(sequence)

    async def _from_peer(
        self, sequence: Sequence, source: FromPeer, compute_seconds: float
    ) -> Received | None:
        engine, started = self._engine, self._engine.clock()
        try:
            return await within(max(compute_seconds, MIN_SECONDS), self._receiver.pull(sequence, source.peer))
        except (KvbatonError, TimeoutError) as error:
            engine.metrics.peer_misses.inc()
            log.info("A cached prefix did not arrive from %s", str(error) or f"{source.peer.address} in time")
        if (seconds := engine.clock() - started) > compute_seconds:  # so that the routers stop asking
            engine.load_meter.observe_pull(0, seconds, engine.clock())
        return None

    async def _from_disk(
        self, sequence: Sequence, num_tokens: int, compute_seconds: float
    ) -> Received | None:
        if not (self._disk and self._disk.is_readable):
            return None
        received, started = None, self._engine.clock()
        with suppress(TimeoutError):
            received = await within(max(compute_seconds, MIN_SECONDS), self._disk.load(sequence, num_tokens))
        self._disk.observe_load(self._engine.clock() - started, compute_seconds * bool(received))
        return received
