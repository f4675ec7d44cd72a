"""The step loop: schedule, run, hand on the tokens. All of a group's state lives on this event
loop, and only the ranks' arithmetic happens elsewhere, so nothing here needs a lock.
"""

import asyncio
import time
from collections import Counter, deque
from typing import Protocol

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.grammars import Grammars
from kvbaton.common.job import Job, Sampling
from kvbaton.common.watchdog import within
from kvbaton.engine.core.batching import build_step
from kvbaton.engine.core.grammar_masks import GrammarMasks
from kvbaton.engine.core.load_meter import LoadMeter
from kvbaton.engine.core.metrics import WorkerMetrics
from kvbaton.engine.core.scheduler import Chunk, Scheduler, effort_of
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.planning.sizing import Sizes
from kvbaton.engine.step import Ints, Step, StepOutput
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo, Score
from kvbaton.protos.v1.worker_pb2 import PromptScores, Token

STEP_SECONDS = 600


class Ranks(Protocol):
    """A group's ranks, driven as one."""

    depth: int  # steps that may be in flight; they end in order
    infos: list[RankInfo]
    sizes: Sizes

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        """Where their KV may be pulled. A rank in this process serves it on the group's own server."""

    def run(self, step: Step) -> asyncio.Future[StepOutput]: ...

    async def pull(self, offer: KvLocation, tokens: range, into: Ints) -> Counter[str]:
        """Returns the bytes by transport. However it ends, no rank writes to `into` afterwards."""


class Listener(Protocol):
    def admitted(self, sequence: Sequence) -> None:
        """A sequence has its blocks; `sequence.computed` of it came from the cache."""

    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None:
        """A chunk is computed. If it was the last, `tokens` has one for each choice."""

    def scored(self, scores: PromptScores) -> None: ...

    def settled(self) -> None:
        """Nothing more happens until a step ends or the engine is woken."""

    async def announce_trial(self) -> None:
        """Returns once the routers know whom to blame for the next step, should it be the group's last."""


class Engine:
    def __init__(
        self, scheduler: Scheduler, ranks: Ranks, metrics: WorkerMetrics, grammars: Grammars
    ) -> None:
        self.guides = GrammarMasks(grammars, self.wake)
        self.scheduler, self.ranks, self.metrics = scheduler, ranks, metrics
        self.load = LoadMeter(scheduler, ranks.depth)
        self._woken = asyncio.Event()
        self._in_flight: deque[tuple[asyncio.Future[StepOutput], list[Chunk], float]] = deque()

    def wake(self, *_: object) -> None:
        """Call after any change to the scheduler."""
        self._woken.set()

    async def warm_up(self, longest: int) -> None:
        """A few steps before any request: they check that the ranks compute, and give a first pace."""
        scheduler = self.scheduler
        blocks = scheduler.pool.take(-(-longest // scheduler.block_size)) or []
        sequence = Sequence(Job(0, (0,), Sampling(1, 0)), [0], [0] * longest, blocks=blocks)
        for turn, count in enumerate([1, 1, longest]):
            chunks, started = [Chunk(sequence, 0, count, (0,))], time.monotonic()
            await within(STEP_SECONDS, self.ranks.run(build_step(chunks, scheduler.block_size)))
            if turn:  # the first records the kernels and touches their buffers
                scheduler.pace.observe(effort_of(chunks), time.monotonic() - started)
        scheduler.pool.release(blocks)

    async def run(self, listener: Listener) -> None:
        scheduler = self.scheduler
        in_flight, was_trial = self._in_flight, False
        while True:
            self._woken.clear()
            while in_flight and in_flight[0][0].done():
                step, chunks, started = in_flight.popleft()
                seconds = time.monotonic() - started
                self.metrics.step_seconds.observe(seconds)
                self.load.stepped(chunks, seconds)
                scheduler.pace.observe(effort_of(chunks), seconds)
                self._finish(chunks, step.result(), listener)
            await self.guides.catch_up()
            while len(in_flight) < self.ranks.depth and (chunks := scheduler.schedule(time.monotonic())):
                work = build_step(chunks, scheduler.block_size)
                if scheduler.on_trial or was_trial:
                    was_trial = bool(scheduler.on_trial)
                    self._announce_admissions(listener)
                    await listener.announce_trial()
                step = self.ranks.run(work)
                step.add_done_callback(self.wake)
                in_flight.append((step, chunks, time.monotonic()))
            scheduler.reserve()
            self._announce_admissions(listener)
            listener.settled()
            await self._woken.wait()

    async def watch(self) -> None:
        """Raises if a step hangs, which the group's signs of life would not show."""
        while not (self._in_flight and time.monotonic() - self._in_flight[0][2] > STEP_SECONDS):  # noqa: ASYNC110
            await asyncio.sleep(1)
        raise KvbatonError(f"A step has not ended in {STEP_SECONDS} s.", Code.UNAVAILABLE)

    def _announce_admissions(self, listener: Listener) -> None:
        for sequence in self.scheduler.take_admitted():
            listener.admitted(sequence)

    def _finish(self, chunks: list[Chunk], sampled: StepOutput, listener: Listener) -> None:
        draws = iter(range(len(sampled.tokens)))
        for chunk in chunks:
            sequence, job = chunk.sequence, chunk.sequence.job
            scores = [_score(sampled, next(draws), job.sampling) for _ in range(chunk.scores)]
            tokens = [
                Token(job=job.id, choice=choice, id=sampled.tokens[i], score=_score(sampled, i, job.sampling))
                for choice, i in zip(chunk.choices, draws, strict=False)
            ]
            self.scheduler.complete(chunk)
            if scores and not sequence.ended:
                listener.scored(
                    PromptScores(job=job.id, first_position=chunk.start + 1, scores=filter(None, scores))
                )
            if not sequence.ended:
                listener.advanced(sequence, tokens)
        self.metrics.computed_tokens.inc(sum(chunk.stop - chunk.start for chunk in chunks))
        self.metrics.sampled_tokens.inc(len(sampled.tokens))


def _score(sampled: StepOutput, draw: int, sampling: Sampling) -> Score | None:
    if not sampling.logprobs:
        return None
    width = len(sampled.top_ids) // len(sampled.tokens)
    top = slice(draw * width, draw * width + min(sampling.top_logprobs, width))
    return Score(
        logprob=sampled.logprobs[draw], top_ids=sampled.top_ids[top], top_logprobs=sampled.top_logprobs[top]
    )
