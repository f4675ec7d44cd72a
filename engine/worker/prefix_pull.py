"""Pulls a cached prefix from a peer. That only saves time, so it has a deadline and may come to nothing."""

import asyncio
from collections.abc import Callable

from kvbaton.common.service import log
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.worker.kv_receiver import KvReceiver, PullResult
from kvbaton.protos.v1.worker_pb2 import PrefixSource

MIN_SECONDS = 1.0  # that a pull is given. It gets longer if computing the tokens would take longer.


def start_prefix_pull(
    engine: Engine, receiver: KvReceiver, sequence: Sequence, prefix: PrefixSource, on_end: Callable[[], None]
) -> Callable[[], object]:
    """Returns a function that cancels it. At `on_end` the sequence is running, unless it was aborted."""
    scheduler, metrics = engine.scheduler, engine.metrics
    cached, started = sequence.num_computed, engine.clock()
    compute_seconds = scheduler.policy.cost_model.seconds(StepSize().plus(cached, prefix.tokens - cached))

    def count(result: PullResult) -> None:
        if result.num_tokens:
            metrics.peer_tokens.inc(result.num_tokens - cached)
            metrics.peer_bytes.inc(result.num_bytes)
            return
        metrics.peer_misses.inc()
        log.info("A cached prefix did not arrive from %s", result.error or f"{prefix.address} in time")
        if (seconds := engine.clock() - started) > compute_seconds:  # so that the routers stop asking
            engine.load_meter.observe_pull(0, seconds, engine.clock())

    def finish(result: PullResult) -> None:
        deadline.cancel()
        if sequence.state is SequenceState.RECEIVING:
            count(result)
            scheduler.finish_pulling_prefix(sequence, result.num_tokens)
        on_end()

    cancel = receiver.start(sequence, prefix, finish)
    deadline = asyncio.get_running_loop().call_later(max(compute_seconds, MIN_SECONDS), cancel)
    return cancel
