"""The step loop: schedule, run, hand on the tokens. All of a group's state lives on this event
loop, and only the ranks' arithmetic happens elsewhere, so nothing here needs a lock.
"""

import asyncio
import time
from collections import Counter, deque
from typing import Protocol

from kvbaton.common import rpc
from kvbaton.engine.batching import build_step
from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.engine.scheduler import Chunk, Scheduler
from kvbaton.engine.sequence import Sequence
from kvbaton.engine.step import Ints, Sampled, Step
from kvbaton.protos.v1.transfer_pb2 import Holder, Offer
from kvbaton.protos.v1.types_pb2 import RankInfo
from kvbaton.protos.v1.worker_pb2 import Token


class Ranks(Protocol):
    """A group's ranks, driven as one."""

    depth: int  # steps that may be in flight; they end in order
    infos: list[RankInfo]

    def holders(self, server: rpc.Server, address: str) -> list[Holder]:
        """Where their KV may be pulled. A rank in this process serves it on the group's own server."""

    def run(self, step: Step) -> asyncio.Future[Sampled]: ...

    async def pull(self, offer: Offer, tokens: range, into: Ints) -> Counter[str]:
        """Returns the bytes by transport. However it ends, no rank writes to `into` afterwards."""


class Listener(Protocol):
    def admitted(self, sequence: Sequence) -> None:
        """A prompt has its blocks; `sequence.computed` of it came from the cache."""

    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None:
        """A chunk is computed. If it was the last, `tokens` has one for each choice."""

    def settled(self) -> None:
        """Nothing more happens until a step ends or the engine is woken."""


class Engine:
    def __init__(self, scheduler: Scheduler, ranks: Ranks, metrics: WorkerMetrics) -> None:
        self.scheduler, self.ranks, self.metrics = scheduler, ranks, metrics
        self._woken = asyncio.Event()

    def wake(self, *_: object) -> None:
        """Call after any change to the scheduler."""
        self._woken.set()

    async def run(self, listener: Listener) -> None:
        scheduler = self.scheduler
        in_flight: deque[tuple[asyncio.Future[Sampled], list[Chunk], float]] = deque()
        while True:
            self._woken.clear()
            while in_flight and in_flight[0][0].done():
                step, chunks, started = in_flight.popleft()
                self.metrics.step_seconds.observe(time.monotonic() - started)
                self._finish(chunks, step.result(), listener)
            while len(in_flight) < self.ranks.depth and (chunks := scheduler.schedule()):
                step = self.ranks.run(build_step(chunks, scheduler.block_size))
                step.add_done_callback(self.wake)
                in_flight.append((step, chunks, time.monotonic()))
            scheduler.reserve()
            for sequence in scheduler.take_admitted():
                if not sequence.generated:
                    self.metrics.cached_tokens.inc(sequence.computed)
                    listener.admitted(sequence)
            listener.settled()
            await self._woken.wait()

    def _finish(self, chunks: list[Chunk], sampled: Sampled, listener: Listener) -> None:
        draws = zip(sampled.tokens, sampled.logprobs, strict=True)
        for chunk in chunks:
            job = chunk.sequence.job.id
            tokens = [
                Token(job=job, choice=choice, id=token, logprob=logprob)
                for choice, (token, logprob) in zip(chunk.choices, draws, strict=False)
            ]
            self.scheduler.complete(chunk)
            if not chunk.sequence.ended:
                listener.advanced(chunk.sequence, tokens)
        self.metrics.computed_tokens.inc(sum(chunk.stop - chunk.start for chunk in chunks))
        self.metrics.sampled_tokens.inc(len(sampled.tokens))
