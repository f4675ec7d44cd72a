"""What the prefill and decode roles share: the routers' streams, and the jobs that came on them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import ClassVar

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.job import Job
from kvbaton.engine.engine import Engine
from kvbaton.engine.link import Link
from kvbaton.engine.sequence import Sequence
from kvbaton.protos.v1 import types_pb2
from kvbaton.protos.v1.transfer_pb2 import Holder
from kvbaton.protos.v1.types_pb2 import GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Command, Start, Token


@dataclass(frozen=True)
class Group:
    info: GroupInfo
    engine: Engine
    holders: list[Holder]
    vocabulary: int
    transfer_timeout: float


@dataclass(eq=False)
class Work:
    """A job in this group. It is forgotten once its sequences and its transfer have ended."""

    job: Job
    link: Link
    hand_off: bool
    sequences: list[Sequence] = field(default_factory=list)
    cancel_transfer: Callable[[], object] | None = None


class Role(ABC):
    kind: ClassVar[types_pb2.Role.ValueType]
    service: ClassVar[str]

    def __init__(self, group: Group) -> None:
        self.group, self.engine, self.scheduler = group, group.engine, group.engine.scheduler
        self.work: dict[int, Work] = {}
        self.kv_bytes_received = 0
        self._links: set[Link] = set()
        self.engine.metrics.jobs.set_function(lambda: len(self.work))

    @abstractmethod
    def add_to(self, server: rpc.Server) -> None: ...

    @abstractmethod
    def advanced(self, sequence: Sequence, tokens: list[Token]) -> None: ...

    def first_sequence(self, work: Work) -> Sequence:
        return Sequence.of_prompt(work.job)

    def admitted(self, sequence: Sequence) -> None:
        report = self.work[sequence.job.id].link.report
        report.admitted.add(job=sequence.job.id, cached_tokens=sequence.computed)

    def settled(self) -> None:
        s = self.scheduler
        load = Load(
            running=len(s.running),
            waiting=len(s.waiting),
            pending_tokens=sum(
                len(q.tokens) - q.computed for q in (*s.running, *s.waiting) if not q.incoming
            ),
            kv_blocks_in_use=s.pool.in_use,
            kv_bytes_received=self.kv_bytes_received,
        )
        changes = s.pool.take_changes()
        for link in self._links:
            link.flush(load, changes)

    async def Attach(self, commands: AsyncIterator[Command], context: rpc.Context) -> None:
        link = Link(self.group.info, list(self.scheduler.pool.cached))
        self._links.add(link)
        writer = asyncio.create_task(link.write_reports(context))
        self.engine.wake()
        try:
            async for command in commands:
                if command.HasField("start"):
                    self._start(link, command.job, command.start)
                elif work := self.work.get(command.job):  # else it ended as the command travelled
                    self.obey(work, command)
                self.engine.wake()
        finally:
            self._links.remove(link)
            for work in [work for work in self.work.values() if work.link is link]:
                self._abort(work, None)
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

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

    def _start(self, link: Link, job_id: int, start: Start) -> None:
        link.starts_seen += 1
        try:
            if job_id in self.work:
                raise KvbatonError("This job has already started.")
            vocabulary, context = self.group.vocabulary, self.group.info.max_tokens
            job = Job.validated(job_id, start.prompt, start.sampling, vocabulary=vocabulary, context=context)
        except KvbatonError as error:
            link.report.refused.add(job=job_id, reason=error.message)
            return
        work = self.work[job_id] = Work(job, link, start.hand_off)
        work.sequences.append(self.first_sequence(work))
        self.scheduler.add(work.sequences[0])

    def _abort(self, work: Work, choice: int | None) -> None:
        for sequence in [s for s in work.sequences if choice is None or s.choices == [choice]]:
            self.end(work, sequence)
        if not work.sequences and work.cancel_transfer:
            work.cancel_transfer()

    def _forget_if_done(self, work: Work) -> None:
        if not work.sequences and not work.cancel_transfer:
            del self.work[work.job.id]
        self.engine.wake()
