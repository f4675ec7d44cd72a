"""What the prefill and decode roles share: the routers' streams, and the jobs that came on them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.job import Job, check_token_ids
from kvbaton.common.settings import RoleName, WorkerSettings
from kvbaton.common.tracing import Span, start_span
from kvbaton.common.watchdog import Watchdog
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.router_connection import RouterConnection
from kvbaton.protos.v1 import types_pb2
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import Command, PromptScores, Report, Start, Token

TRIAL_NOTICE_SECONDS = 0.5  # a router that reads no faster does not hold up the step


@dataclass(frozen=True)
class Group:
    info: GroupInfo
    engine: Engine
    endpoints: list[KvEndpoint]
    vocabulary: int
    settings: WorkerSettings


@dataclass(eq=False)
class Work:
    """A job in this group. It is forgotten once its sequences and its transfer have ended."""

    job: Job
    link: RouterConnection
    start: Start
    first: Sequence
    sequences: list[Sequence]
    span: Span
    cancel_transfer: Callable[[], object] | None = None


class Role(ABC):
    kind: ClassVar[types_pb2.Role.ValueType]
    name: ClassVar[RoleName]
    service: ClassVar[str]

    def __init__(self, group: Group) -> None:
        self.group, self.engine, self.scheduler = group, group.engine, group.engine.scheduler
        self.work: dict[int, Work] = {}
        self.draining = asyncio.Event()
        self._links: set[RouterConnection] = set()
        self.engine.metrics.jobs.set_function(lambda: len(self.work))

    @abstractmethod
    def add_to(self, server: rpc.Server) -> None: ...

    @abstractmethod
    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None: ...

    @abstractmethod
    def begin_hand_off(self, work: Work) -> None:
        """Its first sequence has its blocks."""

    def admitted(self, sequence: Sequence) -> None:
        work = self.work[sequence.job.id]
        if sequence is work.first:
            self.engine.metrics.cached_tokens.inc(sequence.computed)
            work.span.add_event("has its blocks", cached_tokens=sequence.computed)
            work.link.report.admitted.add(job=work.job.id, cached_tokens=sequence.computed)
            if work.start.hand_off:
                self.begin_hand_off(work)

    def scored(self, scores: PromptScores) -> None:
        self.work[scores.job].link.report.prompt_scores.append(scores)

    def guide(self, work: Work, sequence: Sequence) -> None:
        """Call when a sequence is made, and whenever it grows."""

        def failed(error: BaseException) -> None:
            work.link.report.refused.add(job=work.job.id, reason=str(error), invalid=True)
            self._abort(work, None)

        self.engine.guides.follow(sequence, failed)

    def settled(self) -> None:
        s = self.scheduler
        state = Report(
            load=self.engine.load.read(),
            on_trial=s.on_trial.job.id if s.on_trial else 0,
            draining=self.draining.is_set(),
        )
        changes = s.pool.take_changes()
        for link in self._links:
            link.flush(state, changes)

    async def announce_trial(self) -> None:
        self.settled()
        with suppress(TimeoutError):
            async with asyncio.timeout(TRIAL_NOTICE_SECONDS):
                for link in list(self._links):
                    await link.written.wait()

    @property
    def ready(self) -> bool:
        """Not if every router turns it down: a rollout then stops, and spares the old groups."""
        wanted = not self._links or any(link.compatible for link in self._links)
        return wanted and not self.draining.is_set()

    def drain(self) -> None:
        self.draining.set()
        self.engine.wake()

    async def drained(self) -> None:
        """Routers move what they can to other groups, and the rest ends here."""
        await asyncio.sleep(0.1 if self._links else 0)  # for the starts that are on their way
        with suppress(TimeoutError):
            async with asyncio.timeout(self.group.settings.drain_timeout):
                while self.work or not all(link.written.is_set() for link in self._links):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    async def Attach(self, commands: AsyncIterator[Command], context: rpc.Context) -> None:
        link = RouterConnection(self.group.info, list(self.scheduler.pool.cached))
        watchdog = Watchdog(self.group.settings.liveness_timeout)

        async def read() -> None:
            async for command in commands:
                watchdog.feed()
                self._follow(link, command)

        self._links.add(link)
        self.engine.wake()
        tasks = [
            asyncio.create_task(t)
            for t in (read(), watchdog.expired(), link.write_reports(context), link.beat())
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._links.remove(link)
            for work in [work for work in self.work.values() if work.link is link]:
                self._abort(work, None)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def obey(self, work: Work, command: Command) -> None:
        if command.HasField("abort"):
            self._abort(work, command.abort.choice if command.abort.HasField("choice") else None)

    def end(self, work: Work, sequence: Sequence) -> None:
        self.scheduler.end(sequence)
        work.sequences.remove(sequence)
        self._forget_if_done(work)

    def transfer_started(self, work: Work, sequence: Sequence, cancel: Callable[[], object]) -> None:
        self.scheduler.pin(sequence)
        work.cancel_transfer = cancel

    def transfer_ended(self, work: Work, sequence: Sequence) -> None:
        self.scheduler.unpin(sequence)
        work.cancel_transfer = None
        self._forget_if_done(work)

    def _follow(self, link: RouterConnection, command: Command) -> None:
        if command.HasField("start"):
            self._start(link, command.job, command.start)
        elif command.HasField("drain"):
            self.drain()
        elif command.HasField("incompatible"):
            link.compatible = False
        elif work := self.work.get(command.job):  # else it ended as the command travelled
            self.obey(work, command)
        else:
            return
        self.engine.wake()

    def _start(self, link: RouterConnection, job_id: int, start: Start) -> None:
        link.starts_seen += 1
        same_request = [work for work in self.work.values() if work.start.request == start.request]
        if any(work.start.epoch > start.epoch for work in same_request):
            link.report.refused.add(job=job_id, superseded=True)
            return
        try:
            job = self._validated(job_id, start)
        except KvbatonError as error:
            link.report.refused.add(job=job_id, reason=error.message)
            return
        for work in same_request:
            if work.start.epoch < start.epoch:
                work.link.report.refused.add(job=work.job.id, superseded=True)
                self._abort(work, None)
        incoming = start.hand_off and self.kind == types_pb2.ROLE_DECODE
        tokens = [*job.prompt, *start.made]
        first = Sequence(job, start.choices[:], tokens, incoming, start.probation, time.monotonic())
        self.work[job_id] = work = Work(
            job, link, start, first, [first], start_span(self.name, start.traceparent)
        )
        self.guide(work, first)
        self.scheduler.add(first, first=bool(start.made))  # a stream that has begun waits behind no prompt

    def _validated(self, job_id: int, start: Start) -> Job:
        vocabulary, context = self.group.vocabulary, self.group.info.max_tokens
        job = Job.validated(job_id, start.prompt, start.sampling, vocabulary=vocabulary, context=context)
        check_token_ids("made", start.made, vocabulary)
        choices = len(start.choices)
        if (
            job_id in self.work
            or not 0 < choices <= job.sampling.n
            or len(start.made) >= job.sampling.max_tokens
        ):
            raise KvbatonError("The job has already started, or has nothing left to make.")
        return job

    def _abort(self, work: Work, choice: int | None) -> None:
        for sequence in [s for s in work.sequences if choice is None or s.choices == [choice]]:
            self.end(work, sequence)
        if not work.sequences and work.cancel_transfer:
            work.cancel_transfer()

    def _forget_if_done(self, work: Work) -> None:
        if not work.sequences and not work.cancel_transfer:
            del self.work[work.job.id]
            work.span.end(earlier_tokens=len(work.start.made), preemptions=max(work.first.admissions - 1, 0))
        self.engine.wake()
